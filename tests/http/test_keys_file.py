"""`mistral-serve keys`, and the file that it writes."""

import hashlib
import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mistral_serve import Settings
from mistral_serve.entrypoints.cli import main
from mistral_serve.entrypoints.http import server
from mistral_serve.entrypoints.http.keys import Keys
from mistral_serve.entrypoints.http.keys_file import add_key, read_keys, remove_key

VERSION_1 = Path(__file__).parents[1] / "stored" / "keys" / "version-1.json"
ITS_FIRST_KEY = b"ms-fbf14b71ddebc912f491c83406eb7c3d9f1d45dd6829327dd3ef9b34ea8ae6f4"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys.json"


@pytest.fixture
def keys(file, capsys):
    """Runs the command, and gives its status, its stdout and its stderr."""
    return lambda *words: (main(["keys", *words, "--keys-file", str(file)]), *capsys.readouterr())


def names_in(file):
    return [key.name for key in read_keys(file)]


def test_a_key_is_printed_alone_and_only_its_hash_is_stored_for_its_owner(keys, file):
    status, printed, _ = keys("add", "search")

    [key] = printed.splitlines()
    assert (status, len(key) > 40) == (0, True)
    assert hashlib.sha256(key.encode()).hexdigest() in file.read_text()
    assert all(key[3:] not in path.read_text() for path in file.parent.iterdir())
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_keys_are_listed_and_removed_by_name(keys):
    for name in ("search", "Data science", "ada@example.com"):
        keys("add", name)

    assert keys("remove", "Data science") == (0, "", "")
    assert [line.split("\t")[0] for line in keys("list")[1].splitlines()] == ["search", "ada@example.com"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("add", "search"), "already"),
        (("add", "api_key"), "stands for the setting"),
        (("add", ""), "1 to 64"),
        (("add", "two\nlines"), "printable"),
        (("add", "search "), "no space at its ends"),
        (("remove", "Search"), "no key named 'Search'"),
    ],
)
def test_a_mistake_prints_no_key_and_changes_nothing(keys, file, words, cause):
    keys("add", "search")
    before = file.read_bytes()

    status, printed, error = keys(*words)

    assert (status, printed, cause in error, file.read_bytes()) == (1, "", True, before)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VERSION_1.read_bytes()[:150], "damaged (invalid JSON"),
        (VERSION_1.read_bytes().replace(b'"sha256": "', b'"sha256": "x', 1), "damaged (keys[0].sha256"),
        (VERSION_1.read_bytes().replace(b'"version": 1', b'"version": 2'), "version 2; upgrade"),
        (b'{"version": 1, "keys": []}', "damaged (format"),
        (b"\xff", "cannot be read"),
    ],
    ids=["cut off", "a wrong hash", "newer", "another program's", "not text"],
)
def test_a_file_that_cannot_be_read_is_never_overwritten(keys, file, text, cause):
    file.write_bytes(text)

    for words in (("add", "new"), ("remove", "search"), ("list",)):
        status, printed, error = keys(*words)
        assert (status, printed, cause in error) == (1, "", True), error
    assert file.read_bytes() == text


def test_only_add_makes_a_file_and_it_takes_an_empty_one(keys, file):
    assert all("does not exist" in keys(*words)[2] for words in (("list",), ("remove", "search")))
    assert list(file.parent.iterdir()) == []
    file.touch(0o644)

    assert keys("add", "search")[0] == 0
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_a_write_that_fails_leaves_the_old_file_and_prints_no_key(keys, file, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    keys("add", "search")
    monkeypatch.setattr(os, "fsync", full)

    assert keys("add", "lost")[:2] == (1, "")
    assert names_in(file) == ["search"]
    assert {path.name for path in file.parent.iterdir()} <= {"keys.json", "keys.json.lock"}


def test_changes_at_the_same_time_are_all_kept(file):
    add_key(file, "old")
    names = [f"team {number}" for number in range(12)]
    with ThreadPoolExecutor(13) as pool:
        changes = [*(pool.submit(add_key, file, name) for name in names), pool.submit(remove_key, file, "old")]
    assert [change.exception() for change in changes] == [None] * 13
    assert sorted(names_in(file)) == sorted(names)


def test_a_link_is_written_through(file, tmp_path):
    add_key(file, "search")
    (tmp_path / "link").symlink_to(file)

    remove_key(tmp_path / "link", "search")

    assert names_in(file) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write another user's file")
def test_the_file_keeps_its_owner(file):
    add_key(file, "search")
    os.chown(file, 1234, -1)

    add_key(file, "support")

    assert file.stat().st_uid == 1234


def test_a_file_of_version_1_opens_a_server_and_can_be_added_to(file):
    file.write_bytes(VERSION_1.read_bytes())
    settings = Settings(keys_file=str(file))

    add_key(file, "new")

    server.check_key(settings, "0.0.0.0")
    assert Keys(settings).owner_of([ITS_FIRST_KEY]).name == "search"
    assert json.loads(file.read_bytes())["keys"][:2] == json.loads(VERSION_1.read_bytes())["keys"]
