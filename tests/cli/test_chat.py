import os
import pty
import re
import select
import signal
import subprocess
import sys
import time

import pytest

from testbed import pictures


@pytest.fixture
def chat(cli):
    def run(*lines, flags=(), newline="\n"):
        typed = newline.join(map(str, lines)).encode(errors="surrogateescape")
        status, out, err = cli("chat", "--max-tokens", 5, "--temperature", 0, *flags, stdin=typed)
        assert status == 0
        return out, err

    return run


@pytest.fixture
def answers(miniature_llm):
    """What the Python API says to these turns."""

    def run(*turns, system=None):
        messages, printed = [{"role": "system", "content": system}] if system else [], ""
        for turn in turns:
            messages.append({"role": "user", "content": turn})
            text = miniature_llm.chat(messages, max_tokens=5, temperature=0).text
            messages.append({"role": "assistant", "content": text})
            printed += text + "\n"
        return printed

    return run


def test_history_is_kept_until_it_is_cleared(chat, answers):
    out, _ = chat("One", "", "Two", "/clear", "Two", "/exit", "Never", flags=["--system", "Be brief"])
    assert out == answers("One", "Two", system="Be brief") + answers("Two", system="Be brief")
    assert answers("One", "Two") != answers("One") + answers("Two")


@pytest.mark.parametrize("typed", ["{}/my photo.png", "'{}/my photo.png' ", r"{}/my\ photo.png"])
def test_an_image_goes_with_the_next_message_and_stays_in_the_history(chat, answers, tmp_path, typed):
    picture = pictures.noise(40, 30)
    picture.save(tmp_path / "my photo.png")
    out, _ = chat("/image " + typed.format(tmp_path), "One", "Two")
    assert out == answers([pictures.image_part(picture), "One"], "Two")


def test_bad_turns_leave_the_conversation_as_it_was(chat, answers):
    out, err = chat("One", "/image nothing.png", "/image", "/imgae a.png", "word " * 9000, "Two")
    assert out == answers("One", "Two")
    assert re.findall(r"^error: (\S+):", err, re.MULTILINE) == ["/image", "/image", "/imgae", "prompt"]
    assert "/clear starts" in err


def test_text_stays_text(chat, answers):
    lines = "\ufeff/etc/hosts?", " /tmp is full", '"""def f():', "    /exit", '"""', "caf\udce9"
    assert chat(*lines, newline="\r\n")[0] == answers("/etc/hosts?", "/tmp is full", "def f():\n    /exit", "caf\ufffd")


@pytest.mark.slow
def test_in_a_terminal_ctrl_c_stops_the_answer_and_the_conversation_goes_on(miniature):
    """The miniature never stops by itself, so each answer runs until it is interrupted."""
    ours, theirs = pty.openpty()

    def read_until(pattern):
        seen, deadline = "", time.monotonic() + 300
        while not re.search(pattern, seen, re.DOTALL):
            assert select.select([ours], [], [], max(deadline - time.monotonic(), 0))[0], seen
            seen += os.read(ours, 4096).decode(errors="replace")
        assert "Traceback" not in seen
        return seen

    def start_of_answer():
        os.write(ours, b"Hello\n")
        seen = read_until(r"Hello\r\n.{60}")
        process.send_signal(signal.SIGINT)
        read_until(r"\[stopped.*> ")
        return seen.partition("Hello\r\n")[2][:60]

    # A job that a script starts in the background inherits an ignored Ctrl-C.
    start = "import runpy, signal; signal.signal(2, signal.default_int_handler); runpy.run_module('mistral_serve')"
    flags = ["--model", str(miniature), "--temperature", "0", "--dtype", "float32", "--kv-cache-tokens", "32768"]
    with subprocess.Popen(
        [sys.executable, "-c", start, "chat", *flags], stdin=theirs, stdout=theirs, stderr=theirs
    ) as process:
        os.close(theirs)
        try:
            read_until(r"Ctrl-C.*> ")
            assert start_of_answer() == start_of_answer()  # the stopped turn left no trace
            os.write(ours, b"/exit\n")
            assert process.wait(120) == 0
        finally:
            process.kill()
            os.close(ours)
