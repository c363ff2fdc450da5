"""An adapter through the app and the batch job gives the answer of the model that PEFT merged."""

import json
import shutil
import sys

import pytest

from mistral_serve import LLM, Settings
from mistral_serve.entrypoints.cli import main
from testbed import family
from tests.support import namespace

EXACT = {"device": "cpu", "dtype": "float32", "quantization": "none", "kv_cache_tokens": 256}
pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")


def answer(folder):
    with LLM(Settings(model=str(folder), **EXACT)) as llm:
        return llm.chat([{"role": "user", "content": "Hi"}], max_tokens=8, temperature=0).text


def tune(folder, seed):
    """Saves an adapter in `folder`, and returns what it must answer."""
    merged = shutil.copytree(family.TINY, folder / f"merged-{seed}", ignore=shutil.ignore_patterns("model*"))
    family.adapter(family.TINY, folder / "adapter", seed).merge_and_unload().save_pretrained(merged)
    return answer(merged)


def batch_command(folder):
    (folder / "in.csv").write_text("prompt\nHi\n")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in EXACT.items()]
    return ["batch", "in.csv", "out.jsonl", "--model=adapter", "--max-tokens=8", "--temperature=0", *flags]


def batch_answer(folder):
    return json.loads((folder / "out.jsonl").read_text())["generated_text"]


def test_the_inferless_app(tmp_path):
    pytest.importorskip("inferless", reason="the SDK does not install on Python 3.13")
    import app

    expected = tune(tmp_path, seed=0)
    model = app.InferlessPythonModel(model=str(tmp_path / "adapter"), prepared_dir=str(tmp_path / "volume"), **EXACT)
    model.initialize()
    request = app.RequestObjects(prompt="Hi", system_prompt="", max_tokens=8, repetition_penalty=1)
    assert model.infer(request).generated_text == expected != answer(family.TINY)
    model.finalize()


def test_a_batch_job_does_not_reuse_another_adapters_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command, answers = batch_command(tmp_path), []
    for seed in (0, 1):
        answers.append(tune(tmp_path, seed))
        assert main(command) == 0
        assert batch_answer(tmp_path) == answers[-1]
    assert answers[0] != answers[1]


@pytest.mark.slow
def test_a_batch_job_on_ray(tmp_path):
    pytest.importorskip("ray")
    expected = tune(tmp_path, seed=0)
    done = namespace.run([sys.executable, "-m", "mistral_serve", *batch_command(tmp_path), "--ray"], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert batch_answer(tmp_path) == expected
