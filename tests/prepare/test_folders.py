"""Whatever happens while a folder is made, it is whole or absent, and only the right one is used again."""

import contextlib
import errno
import fcntl
import json
import logging
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants

from mistral_serve import LLM, Settings, SetupError
from mistral_serve.checkpoint.locate import find_checkpoint
from mistral_serve.checkpoint.prepared import shards
from mistral_serve.checkpoint.prepared.manifest import check_prepared
from mistral_serve.checkpoint.prepared.volume import prepared_folder as folder_on_volume
from mistral_serve.checkpoint.prepared.write import prepare
from mistral_serve.entrypoints.cli import main


@pytest.fixture
def volume(tmp_path):
    return tmp_path / "volume"


@pytest.fixture
def settings(source, volume):
    return Settings(model=str(source), prepared_dir=str(volume), device="cpu", dtype="bfloat16")


def prepared_folder(settings):
    return folder_on_volume(find_checkpoint(settings, weights=False), settings)


def content(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def stamps(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*")}


def after_first_shard(monkeypatch, action):
    save = shards.save_file

    def save_and_act(*arguments, **options):
        save(*arguments, **options)
        monkeypatch.setattr(shards, "save_file", save)
        action()

    monkeypatch.setattr(shards, "save_file", save_and_act)


def test_the_command_shows_progress_and_a_second_run_changes_nothing(source, volume, capsys):
    command = ["prepare", str(volume / "a" / "my model"), "--model", str(source)]
    assert main(command) == 0
    out, err = capsys.readouterr()
    assert not out
    assert "100%" in err
    assert f"--model '{volume}/a/my model'" in err
    before = stamps(volume)
    assert main(command) == 0
    assert stamps(volume) == before


def test_shards_keep_to_their_size_and_are_as_readable_as_other_files(settings, volume, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    folder = prepare(settings, volume)
    sizes = sorted(path.stat().st_size for path in folder.glob("*.safetensors"))
    assert len(sizes) > 3
    assert sizes[-2] < 24_000  # with its header; the last is the embeddings, a tensor by itself
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1


def test_a_users_files_are_never_touched(settings, source, tmp_path):
    (tmp_path / "notes").write_text("mine")
    before = stamps(tmp_path)
    for taken in (source, tmp_path, tmp_path / "notes"):
        with pytest.raises(SetupError, match="not an empty folder"):
            prepare(settings, taken)
    assert stamps(tmp_path) == before


def test_files_that_arrive_meanwhile_are_not_overwritten(settings, volume, monkeypatch):
    volume.mkdir()
    after_first_shard(monkeypatch, lambda: (volume / "config.json").write_text("mine"))
    with pytest.raises(SetupError, match="not empty"):
        prepare(settings, volume)
    assert content(volume) == {"config.json": b"mine"}


def test_an_empty_folder_is_filled_through_a_link_but_not_from_inside(settings, volume, tmp_path, monkeypatch):
    volume.mkdir()
    monkeypatch.chdir(volume)
    with pytest.raises(SetupError, match="name a folder in it"):
        prepare(settings, volume)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to(volume)
    prepare(settings, tmp_path / "link")
    assert check_prepared(volume)


@pytest.mark.parametrize("change", [{"dtype": "float16"}, {"quantization": "none"}, {}])
def test_another_setting_or_changed_weights_are_not_reused(settings, source, tmp_path, change):
    first, named = prepared_folder(settings), prepare(settings, tmp_path / "named")
    assert prepared_folder(settings) == first
    if not change:
        weights = source / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
    changed = settings.model_copy(update=change)
    assert check_prepared(prepared_folder(changed)) != check_prepared(first)
    with pytest.raises(SetupError, match=f"was prepared with {next(iter(change), 'revision')}"):
        prepare(changed, named)


def test_a_later_start_needs_no_weights_from_the_hub_until_the_revision_changes(settings, source, monkeypatch):
    repository = source.parent / "hub" / "models--acme--tiny"
    old, new = (shutil.copytree(source, repository / "snapshots" / (letter * 40)) for letter in "ab")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(old.name)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    settings = settings.model_copy(update={"model": "acme/tiny", "kv_cache_tokens": 256})
    first = prepared_folder(settings)

    (old / "model.safetensors").unlink()
    before = stamps(first.parent)
    with LLM(settings) as llm:
        assert llm.chat([{"role": "user", "content": "Hi"}], max_tokens=1).token_ids
    assert stamps(first.parent) == before

    (repository / "refs" / "main").write_text(new.name)
    assert check_prepared(prepared_folder(settings)).revision == new.name
    assert check_prepared(first).revision == old.name


def test_a_prepared_model_is_not_copied_to_the_volume(settings, volume, tmp_path):
    folder = prepare(settings, tmp_path / "named")
    assert prepared_folder(settings.model_copy(update={"model": str(folder)})) == folder
    assert not volume.exists()


DAMAGE = {
    "is missing": lambda folder: next(folder.glob("*.safetensors")).unlink(),
    "bytes instead of": lambda folder: next(folder.glob("*.safetensors")).write_bytes(b"cut"),
    "is damaged": lambda folder: (folder / "prepared.json").write_text('{"format_version": 1, "rec'),
    "format 2.*upgrade": lambda folder: (folder / "prepared.json").write_text(json.dumps({"format_version": 2})),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_folder_is_refused_by_name_and_made_again_on_a_volume(settings, volume, cause):
    folder = prepared_folder(settings)
    whole = content(folder)
    DAMAGE[cause](folder)
    with pytest.raises(SetupError, match=cause):
        LLM(Settings(model=str(folder), device="cpu"))
    assert content(prepared_folder(settings)) == whole
    assert list(volume.iterdir()) == [folder]


def test_edits_to_a_damaged_folder_are_not_lost(settings, volume, caplog):
    folder = prepared_folder(settings)
    edits = {"chat_template.jinja": b"mine", "generation_config.json": b'{"eos_token_id": [2, 4]}'}
    for name, edit in edits.items():
        (folder / name).write_bytes(edit)
    next(folder.glob("*.safetensors")).unlink()

    assert prepared_folder(settings) == folder

    [kept] = set(volume.iterdir()) - {folder}
    assert content(kept) == edits
    assert str(kept) in caplog.text


def test_a_cut_source_is_named(settings, source, volume):
    weights = source / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(SetupError, match=r"model\.safetensors is missing, cut off"):
        prepare(settings, volume / "out")
    assert not list(volume.iterdir())


@contextlib.contextmanager
def files_up_to(size):
    """The kernel then fails a write midway, as on a disk that fills."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_disk_that_fills_leaves_nothing_and_does_not_stop_a_start(settings, source, volume, caplog):
    with files_up_to(5_000_000):  # more than the tokenizer, less than the embeddings
        with pytest.raises(SetupError, match=r"cannot write .*File too large"):
            prepare(settings, volume / "out")
        assert prepared_folder(settings) == source
    assert "File too large" in caplog.text
    assert not list(volume.iterdir())
    assert check_prepared(prepared_folder(settings))


def test_too_small_a_disk_is_refused_before_quantizing(settings, volume, monkeypatch):
    usage = shutil.disk_usage(volume.parent)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=6_000_000))
    with pytest.raises(SetupError, match="needs 6 MB, and the disk has 6 MB free"):
        prepare(settings, volume)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=6_500_000))
    assert check_prepared(prepare(settings, volume))


def test_a_volume_that_cannot_be_written_does_not_stop_a_start(settings, source, volume, caplog):
    volume.touch()  # permissions would not stop root
    assert prepared_folder(settings) == source
    assert f"cannot write {volume}" in caplog.text


STALLING_REPLICA = """
import sys
from mistral_serve import Settings
from mistral_serve.checkpoint.prepared import volume, shards
from mistral_serve.checkpoint import locate as checkpoint

save = shards.save_file
shards.save_file = lambda *arguments, **options: (save(*arguments, **options), print(flush=True), sys.stdin.read())
settings = Settings.model_validate_json(sys.argv[1])
volume.prepared_folder(checkpoint.find_checkpoint(settings, weights=False), settings)
"""


@pytest.mark.slow
def test_a_replica_at_work_is_left_alone_and_a_killed_one_is_cleared_away(settings, source, volume, caplog):
    caplog.set_level(logging.INFO, "mistral_serve")
    command = [sys.executable, "-c", STALLING_REPLICA, settings.model_dump_json()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as replica:
        try:
            assert replica.stdout.readline()
            assert prepared_folder(settings) == source
            assert "Another process" in caplog.text
        finally:
            replica.kill()
    assert [path.parent.name[:22] for path in volume.glob("*/*.safetensors")] == [".mistral-serve-partial"]
    folder = prepared_folder(settings)
    assert check_prepared(folder)
    assert list(volume.iterdir()) == [folder]


def test_commands_at_once_all_succeed_and_one_does_the_work(settings, volume, caplog):
    caplog.set_level(logging.INFO, "mistral_serve")
    with ThreadPoolExecutor(3) as pool:
        (folder,) = set(pool.map(prepare, [settings] * 3, [volume / "out"] * 3))
    assert check_prepared(folder)
    assert list(volume.iterdir()) == [folder]
    assert sum(message.startswith("Preparing") for message in caplog.messages) == 1


def no_locks(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.mark.parametrize("flock", [no_locks, lambda *_: None], ids=["no locks", "locks local to each machine"])
def test_two_replicas_on_nfs_without_shared_locks_end_with_one_whole_folder(settings, volume, monkeypatch, flock):
    expected = content(prepare(settings, volume.parent / "alone"))
    monkeypatch.setattr(fcntl, "flock", flock)
    second = []
    after_first_shard(monkeypatch, lambda: second.append(prepared_folder(settings)))
    assert [prepared_folder(settings)] == second == list(volume.iterdir())
    assert content(second[0]) == expected
