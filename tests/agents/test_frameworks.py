"""Agent frameworks, Mistral's client and lm-evaluation-harness, against the real server.

The tool loops run on a model that always calls a tool and then answers, so that no library needs to force a call.
"""

import json
import re
from pathlib import Path

import pytest
import torch

from testbed import scripted
from tests.support.clients import run_client

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs" / "server.md").read_text(encoding="utf-8").split("## Clients")[1]
SNIPPETS = dict(re.findall(r"(?s)\n### ([^\n]+)\n[^#`]*(?:`[^`]+`[^#`]*)*```python\n(.*?)```", PAGE))
PRINTED = {
    "The openai client": r'snow=\w+\n\{"snow": ?\w+}',
    "OpenAI Agents SDK": r"looking up \w+\nIt snows\.",
    "pydantic-ai": r"looking up \w+\nIt snows\.",
    "Mistral's client": r'weather\{"city": ?"\w+"}',
    "LangChain": r"'name': 'weather', 'args': \{'city'",
    "LiteLLM": "shorten the history",
}
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a small green frog"]),
    ("Water freezes when it gets", ["cold", "loud", "written down"]),
    ("A week has seven", ["days", "legs", "Żółw 🦒"]),
    ("Bees make", ["honey", "glass", "long speeches"]),
    ("Two plus two is", ["four", "nine", "Tuesday"]),
    ("The opposite of up is", ["down", "purple", "up again"]),
]


@pytest.mark.parametrize("name", ["agents_sdk", "pydantic_ai", "mistralai"])
def test_a_whole_tool_loop_in(name, tmp_path):
    run_client(scripted.caller(), tmp_path, "python", "-m", "tests.agents.frameworks", name, "{url}")


@pytest.mark.parametrize("client", sorted({*SNIPPETS, *PRINTED}))
def test_the_docs_snippet_for(client, tmp_path):
    (tmp_path / "snippet.py").write_text(SNIPPETS[client])
    at_the_url = "import sys; exec(open('snippet.py').read().replace('http://127.0.0.1:8000', sys.argv[1]))"

    assert re.search(PRINTED[client], run_client(scripted.caller(), tmp_path, "python", "-c", at_the_url, "{url}"))


def test_lm_evaluation_harness_gets_transformers_scores(transplant, tmp_path):
    from transformers import AutoModelForImageTextToText, AutoTokenizer

    rows = [json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS]
    (tmp_path / "facts.jsonl").write_text("\n".join(rows))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "facts.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "facts.yaml").write_text(json.dumps(task))

    run_client(
        *(transplant, tmp_path, "lm_eval", "--model", "local-completions", "--batch_size", "16"),
        *("--model_args", f"base_url={{url}}/v1/completions,model={transplant}"),
        *("--include_path", tmp_path, "--tasks", "facts", "--log_samples", "--output_path", "scores"),
        OPENAI_API_KEY="sesame",
        MISTRAL_SERVE_DTYPE="float32",
    )

    model = AutoModelForImageTextToText.from_pretrained(transplant, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(transplant)

    @torch.no_grad()
    def likelihood(question, choice):
        ids, start = tokenizer.encode(f"{question} {choice}"), len(tokenizer.encode(question))
        logprobs = model(torch.tensor([ids])).logits[0].log_softmax(dim=1)
        return sum(logprobs[place - 1, ids[place]].item() for place in range(start, len(ids)))

    [samples] = tmp_path.glob("scores/*/samples_facts*.jsonl")
    samples = [json.loads(line) for line in samples.read_text(encoding="utf-8").splitlines()]
    found = [float(score) for sample in samples for score, _ in sample["filtered_resps"]]
    expected = [likelihood(question, choice) for question, choices in QUESTIONS for choice in choices]
    print("largest difference:", max(abs(a - b) for a, b in zip(found, expected, strict=True)))
    assert found == pytest.approx(expected, abs=1e-3)
    assert sum(sample["acc"] for sample in samples) >= 5
