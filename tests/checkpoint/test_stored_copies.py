"""The volumes that two commits prepared from `tiny` with an adapter's files beside its weights. Never edit them.

f4a154e copied the adapter's config and left its tensors out. c2017e8 merged them.
"""

import os
import shutil

import pytest

from mistral_serve import LLM, Settings
from tests.test_stored_formats import ANSWER, STORED, WRITTEN_AT_NS

VOLUMES = STORED.with_name("adapter-beside-weights")
MERGED = "GqjSqjlnrvDASlnrvVqYnrvV"  # as c2017e8 answered


def answer(model, **settings):
    with LLM(Settings(model=str(model), device="cpu", kv_cache_tokens=1024, **settings)) as llm:
        return llm.chat(**ANSWER["request"]).text


@pytest.mark.parametrize(("commit", "text"), [("f4a154e", ANSWER["text"]), ("c2017e8", MERGED)])
def test_each_copy_gives_the_answer_of_what_it_holds(commit, text, caplog):
    [copy] = (VOLUMES / commit).iterdir()

    assert answer(copy, dtype="float32") == text
    assert ("holds the adapter twice" in caplog.text) == (text == MERGED)


def test_the_settings_that_made_a_copy_still_start_from_it(tmp_path):
    both, volume = tmp_path / "both", shutil.copytree(VOLUMES / "c2017e8", tmp_path / "volume")
    for part in (STORED / "tiny", VOLUMES / "adapter"):
        shutil.copytree(part, both, dirs_exist_ok=True)
    for path in both.iterdir():
        os.utime(path, ns=(WRITTEN_AT_NS, WRITTEN_AT_NS))
    [copy] = volume.iterdir()

    assert answer(both, prepared_dir=str(volume), dtype="bfloat16") == answer(copy, dtype="bfloat16")
    assert list(volume.iterdir()) == [copy]
