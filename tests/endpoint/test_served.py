"""What an app tells of itself must hold from one start to the next."""

import json

import pytest

from mistral_serve import Settings
from mistral_serve.batch.fingerprint import model_fingerprint
from mistral_serve.checkpoint.fingerprint import fingerprint_on_volume
from mistral_serve.checkpoint.hub import PINNED_REVISIONS
from mistral_serve.checkpoint.locate import Checkpoint
from mistral_serve.checkpoint.prepared.manifest import recipe_for, write_manifest
from mistral_serve.entrypoints.inferless import answer
from mistral_serve.settings import DEFAULT_MODEL


def test_a_volumes_copy_is_the_model_that_it_was_made_from(tmp_path):
    source = Checkpoint(DEFAULT_MODEL, PINNED_REVISIONS[DEFAULT_MODEL], tmp_path / "hub")
    write_manifest(tmp_path, recipe_for(source, "nf4", "bfloat16"), "main", "searched")

    first, later = (
        fingerprint_on_volume(each, Settings()) for each in (source, Checkpoint(source.name, None, tmp_path))
    )

    assert first == later == model_fingerprint(Settings())


@pytest.mark.parametrize(("variables", "at_once"), [({}, 4), ({"BATCH_SIZE": "16"}, 32)])
def test_a_deployment_asks_for_two_batches_at_a_time(miniature_llm, monkeypatch, variables, at_once):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert json.loads(answer(miniature_llm, {"max_tokens": 1})["model"])["at_once"] == at_once
