"""Downloads, by the real hub client from a stand-in on loopback."""

import pytest
from huggingface_hub import constants, file_download

from mistral_serve import Settings, SetupError
from mistral_serve.checkpoint.hub import PINNED_REVISIONS, HubError, HubModel
from mistral_serve.checkpoint.locate import CONFIG_FILES, find_checkpoint
from mistral_serve.settings import DEFAULT_MODEL
from tests.checkpoint.hub import FAULTS, TOKEN

COMMIT = PINNED_REVISIONS[DEFAULT_MODEL]
SMALL = {"config.json", "tekken.json", "SYSTEM_PROMPT.txt", "model.safetensors.index.json"}
SHARDS = {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"}
FILES = SMALL | SHARDS | {"consolidated.safetensors", "README.md", "onnx/config.json"}


@pytest.fixture(autouse=True)
def _published(hub):
    hub.publish(DEFAULT_MODEL, {name: name.encode() for name in FILES}, commit=COMMIT, gated=True)


def files_of(checkpoint):
    return {str(path.relative_to(checkpoint.folder)) for path in checkpoint.folder.rglob("*")}


def test_only_the_needed_files_of_the_pinned_revision_are_downloaded(monkeypatch):
    assert files_of(find_checkpoint(Settings(hf_token=TOKEN), weights=False)) == SMALL
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    checkpoint = find_checkpoint(Settings(), weights=True)
    assert (files_of(checkpoint), checkpoint.revision) == (SMALL | SHARDS, COMMIT)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"HTTP 401.*Accept its terms.*HF_TOKEN"),
        ({"hf_token": "hf_wrong"}, r"HTTP 403.*Accept its terms"),
        ({"revision": "v9"}, "has no revision v9"),
        ({"model": "nobody/nothing"}, "no such model"),
        ({"model": "not a name"}, "neither a folder nor a hub id"),
        ({"model": "./missing"}, "no folder ./missing"),
        ({"model": "~nobody-here/model"}, "cannot be opened"),
        ({"model": "long" * 2000}, "cannot be opened"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(settings, message):
    with pytest.raises(SetupError, match=message):
        find_checkpoint(Settings(**settings), weights=False)


def test_a_folder_that_is_no_model_says_what_it_lacks(tmp_path):
    with pytest.raises(SetupError, match=r"no config\.json"):
        find_checkpoint(Settings(model=str(tmp_path)), weights=False)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(SetupError, match="safetensors"):
        find_checkpoint(Settings(model=str(tmp_path)), weights=True)


STAGES = {
    "naming the commit": lambda request: "/revision/" in request.path or request.path.endswith("/acme/tiny"),
    "listing the files": lambda request: "/tree/" in request.path,
    "describing a file": lambda request: request.command == "HEAD",
    "sending a file": lambda request: request.command == "GET" and "/resolve/" in request.path,
}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("fault", FAULTS)
def test_every_fault_of_the_hub_is_an_error_that_names_the_model(hub, monkeypatch, stage, fault):
    hub.publish("acme/tiny", {"config.json": b"{ }"})
    hub.fault = lambda request: STAGES[stage](request) and FAULTS[fault](request)
    if fault == "silence":
        for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
            monkeypatch.setattr(constants, name, 0.05)
        monkeypatch.setattr(file_download, "_ETAG_RETRY_TIMEOUT", 0.05)
    with pytest.raises(SetupError, match="acme/tiny"):
        find_checkpoint(Settings(model="acme/tiny"), weights=False)


def test_an_endpoint_that_is_no_url_is_named(monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", "http://127.0.0.1:port")
    with pytest.raises(HubError, match=r"127\.0\.0\.1:port.*HF_ENDPOINT"):
        find_checkpoint(Settings(), weights=False)


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "hub").touch()
    with pytest.raises(HubError, match=str(tmp_path / "hub")):
        find_checkpoint(Settings(hf_token=TOKEN), weights=False)


def test_a_token_may_end_in_a_line_break():
    assert find_checkpoint(Settings(hf_token=f"{TOKEN}\n"), weights=False).revision == COMMIT


@pytest.mark.parametrize("token", ["hf_secret\nmore", "\u201chf_secret\u201d"])
def test_a_mangled_token_is_named_and_never_shown(token):
    with pytest.raises(HubError, match="token has a character") as caught:
        find_checkpoint(Settings(hf_token=token), weights=False)
    assert "secret" not in str(caught.value)


def test_a_cache_with_no_system_prompt_is_refused_offline_until_one_start_has_reached_the_hub(monkeypatch):
    """A model that thinks would answer otherwise without it."""
    HubModel(DEFAULT_MODEL, COMMIT, TOKEN).download(CONFIG_FILES)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(HubError, match="could not be downloaded"):
        find_checkpoint(Settings(), weights=False)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    find_checkpoint(Settings(hf_token=TOKEN), weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert files_of(find_checkpoint(Settings(), weights=False)) == SMALL
