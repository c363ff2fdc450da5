"""A real server of someone else's. It sees pictures, and ignores a schema with only a line in its log."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from testbed import pictures
from tests.batch.files import an_object, column, write_jsonl
from tests.inferless.world import ROOT
from tests.support import namespace

# In a namespace with only loopback, where the port is sure to be free.
SCRIPT = """
"$BIN/transformers" serve "$MODEL" --port 8000 --device cpu --dtype float32 >server.log 2>&1 &
trap 'kill $!; wait' EXIT
until grep -q 'Uvicorn running' server.log; do kill -0 $! || exit 1; sleep 0.5; done
ours() { "$BIN/python" -m mistral_serve "$@" --temperature 0 --max-tokens 20 --endpoint http://127.0.0.1:8000/v1; }
ours ask "What is the capital of France?"
ours batch in.jsonl plain.jsonl
ours batch in.jsonl schema.jsonl --json-schema schema.json --limit 1
ours batch in.jsonl scored.jsonl --json-schema schema.json --confidence
"""


@pytest.mark.slow
def test_it_answers_what_it_can_and_the_rest_is_refused_by_name(demo, tmp_path):
    model = shutil.copytree(demo, tmp_path / "model")
    config = json.loads((model / "preprocessor_config.json").read_text())
    (model / "preprocessor_config.json").write_text(json.dumps(config | {"do_image_splitting": False}))  # for speed
    pictures.word("HELLO").save(tmp_path / "a.png")
    rows = [{"prompt": "What is the capital of Italy?"}, {"prompt": "What word is this?", "image": "a.png"}]
    write_jsonl(tmp_path / "in.jsonl", rows)
    (tmp_path / "schema.json").write_text(json.dumps(an_object(code={"type": "string", "pattern": "^Q7Z$"})))
    variables = {"BIN": str(Path(sys.executable).parent), "MODEL": str(model), "PYTHONPATH": str(ROOT)}

    done = namespace.run(
        ["sh", "-c", SCRIPT], timeout=900, cwd=tmp_path, env=os.environ | variables | {"HF_HUB_OFFLINE": "1"}
    )

    print(done.stdout, done.stderr, (tmp_path / "server.log").read_text())
    assert "Paris" in done.stdout
    city, word = column(tmp_path / "plain.jsonl")
    assert ("Rome" in city, "hello" in word.lower()) == (True, True)
    [error] = column(tmp_path / "schema.jsonl", "error")
    assert error.startswith("--json-schema: the endpoint does not enforce it")
    assert "error: --confidence: only a server of mistral-serve" in done.stderr
