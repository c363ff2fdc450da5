"""Replicas that share a volume, each with an empty cache, while the hub comes and goes."""

import shutil

import pytest
from huggingface_hub import constants

from mistral_serve import LLM, Settings, SetupError
from mistral_serve.checkpoint.adapter import ADAPTER_CONFIG
from mistral_serve.checkpoint.locate import find_checkpoint
from testbed import family, pictures
from testbed.family import TINY
from tests.checkpoint.hub import FAULTS, TOKEN

# Two volumes that f4a154e prepared from the hub's commit "aaa...". Never edit them.
STORED = TINY.parents[1] / "hub-models"
QUESTION = [{"role": "user", "content": [pictures.image_part(pictures.noise(40, 30)), "Hi"]}]


@pytest.fixture
def volume(tmp_path):
    return tmp_path / "volume"


@pytest.fixture
def replica(hub, volume):
    hub.publish("acme/tiny", TINY)

    def answer(**settings):
        shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)
        settings = {"model": "acme/tiny", "prepared_dir": str(volume), "dtype": "float32"} | settings
        with LLM(Settings(device="cpu", kv_cache_tokens=256, **settings)) as llm:
            assert llm.model_name == settings["model"]
            reply = llm.chat(QUESTION, max_tokens=6, temperature=0, logprobs=True)
        return reply.prompt_token_ids, [entry.logprob for entry in reply.logprobs]

    return answer


@pytest.fixture
def adapter(tmp_path):
    family.adapter(TINY, tmp_path / "adapter")
    family.edit_json(tmp_path / "adapter" / ADAPTER_CONFIG, base_model_name_or_path="acme/tiny")
    return tmp_path / "adapter"


def files(*folders):
    return {path.name: path.read_bytes() for folder in folders for path in folder.iterdir()}


def test_a_new_replica_starts_with_the_hub_down(hub, replica, caplog):
    first = replica()
    for fault in ("an outage", "a dropped connection", "a proxy's page"):
        hub.fault = FAULTS[fault]
        assert replica() == first
    assert caplog.text.count("Starting from") == 3


def test_a_pinned_commit_does_not_ask_the_hub_at_all(hub, replica):
    commit = hub.branches["acme/tiny", "main"]
    first = replica(revision=commit)
    hub.requests.clear()
    assert replica(revision=commit) == first
    assert hub.requests == []


def test_the_template_is_the_copys_with_the_hub_up_too(replica, volume):
    before, _ = replica()
    [path] = volume.glob("*/chat_template.json")
    path.write_text(path.read_text().replace("<s>", "<s>abc"))
    assert len(replica()[0]) == len(before) + 3


def test_a_copy_of_anything_else_does_not_stand_in_and_nor_does_a_cut_one(hub, replica, volume):
    replica()
    hub.fault = FAULTS["an outage"]
    for other in ({"revision": "v2"}, {"dtype": "bfloat16"}, {"quantization": "none"}, {"model": "other/tiny"}):
        with pytest.raises(SetupError, match="could not be downloaded"):
            replica(**other)
    next(volume.glob("*/*.safetensors")).write_bytes(b"cut")
    with pytest.raises(SetupError, match="could not be downloaded"):
        replica()


@pytest.mark.slow
def test_each_branch_finds_its_own_newest_copy(hub, replica):
    def publish(branch, start):
        template = (TINY / "chat_template.json").read_bytes().replace(b"<s>", b"<s>" + start)
        hub.publish("acme/tiny", files(TINY) | {"chat_template.json": template}, branch)
        return replica(revision=branch)

    old, new, other = publish("main", b"a"), publish("main", b"b"), publish("v2", b"c")
    hub.fault = FAULTS["an outage"]
    assert old != replica() == new != replica(revision="v2") == other


def test_a_stored_copy_stands_in_and_gets_its_system_prompt(hub, replica, volume):
    """It has no system prompt, and its manifest names no branch."""
    hub.publish("acme/tiny", files(TINY) | {"SYSTEM_PROMPT.txt": b"Be kind."}, commit="a" * 40)
    [copy] = shutil.copytree(STORED / "tiny", volume).iterdir()
    stored = replica(model=str(copy), prepared_dir=None)

    assert replica() == stored
    assert (copy / "SYSTEM_PROMPT.txt").read_text() == "Be kind."
    assert list(volume.iterdir()) == [copy]
    hub.fault = FAULTS["an outage"]
    assert replica() == stored


def test_a_stored_copy_that_left_its_adapter_out_does_not_stand_in(hub, replica, volume):
    shutil.copytree(STORED / "both", volume)
    hub.fault = FAULTS["an outage"]
    with pytest.raises(SetupError, match="could not be downloaded"):
        replica(model="acme/both")


def test_weights_beside_an_adapter_are_refused_unread_and_an_older_commits_copy_does_not_stand_in(
    hub, replica, adapter
):
    replica()
    hub.publish("acme/tiny", files(TINY, adapter))
    hub.requests.clear()
    with pytest.raises(SetupError, match="acme/tiny holds both"):
        replica()
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


@pytest.mark.slow
def test_an_adapter_is_the_same_from_a_folder_and_from_the_hub_and_with_the_hub_down(hub, replica, adapter):
    hub.publish("acme/tuned", files(adapter) | {"config.json": (TINY / "config.json").read_bytes()})
    names = [str(adapter), "acme/tuned"]
    tuned = replica(model=str(adapter), prepared_dir=None)
    assert tuned != replica()
    assert [replica(model=name) for name in names] == [tuned] * 2
    hub.fault = FAULTS["an outage"]
    assert [replica(model=name) for name in names] == [tuned] * 2


def test_an_adapter_is_judged_with_no_weights_and_its_base_gets_the_token_and_its_own_revision(hub, adapter):
    commit = hub.publish("acme/tiny", TINY, "v1", gated=True)
    family.edit_json(adapter / ADAPTER_CONFIG, revision="v1")
    hub.publish("acme/tuned", adapter, "best")
    settings = {"model": "acme/tuned", "revision": "best"}

    with pytest.raises(SetupError, match=r"(?s)refused acme/tiny.*acme/tuned is an adapter"):
        find_checkpoint(Settings(**settings), weights=False)
    assert find_checkpoint(Settings(**settings, hf_token=TOKEN), weights=False).base.revision == commit
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


def test_a_copy_on_another_base_does_not_stand_in_for_a_pinned_one(hub, replica, adapter, volume):
    first = hub.branches["acme/tiny", "main"]
    hub.publish("acme/tiny", files(TINY) | {"README.md": b"moved"})
    pinned = {"model": "acme/tuned", "revision": hub.publish("acme/tuned", adapter)}
    replica(**pinned)
    replica(**pinned, base_revision=first)
    assert len(list(volume.glob("*/prepared.json"))) == 2
