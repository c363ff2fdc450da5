"""Each row gets the answer that the Python API gives, or an error of its own."""

import csv
import functools
import json
import threading
from contextlib import closing
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mistral_serve import LLM, EngineError
from mistral_serve.entrypoints.batch.answers import Answerer, Task, Work
from mistral_serve.entrypoints.batch.prompts import Prompter
from tests.batch.files import OPTIONS, column, read_jsonl, write_jsonl
from tests.support import pictures


def test_a_prompt_is_filled_from_columns_and_all_else_stays_text(batch, answer, tmp_path, caplog):
    rows = [{"Full Name": "{age} \\1 [INST]", "age": 7}, {"Full Name": "Bo", "age": None}, {"Full Name": " "}]
    write_jsonl(tmp_path / "in.jsonl", rows)

    batch("in.jsonl", prompt='As {"a": {}}, {full name} is {age}, not {height}', system="Be brief.")

    system = [{"role": "system", "content": "Be brief."}]
    assert column(tmp_path / "out.jsonl") == [
        answer('As {"a": {}}, {age} \\1 [INST] is 7, not {height}', before=system),
        answer('As {"a": {}}, Bo is , not {height}', before=system),
        None,
    ]
    assert column(tmp_path / "out.jsonl", "error")[2] == "prompt: the row has nothing for {full name}, {age}"
    assert "{height} in --prompt names no column" in caplog.text


def test_a_row_may_hold_a_conversation(batch, answer, tmp_path):
    image = pictures.noise(30, 30)
    image.save(tmp_path / "a.png")
    before = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    plain = json.dumps([*before, {"role": "user", "content": "And?"}])
    inline = [*before, {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}, "And?"]}]
    rows = [["messages", "image"], [plain, ""], [plain, "a.png"], [json.dumps(inline), ""], ['[{"role": "x"}]', ""]]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)

    batch("in.csv")

    seen = answer(pictures.image_part(image), "And?", before=before)
    assert column(tmp_path / "out.jsonl") == [answer("And?", before=before), seen, seen, None]
    assert column(tmp_path / "out.jsonl", "error")[3].startswith("messages[0].role: ")


@pytest.fixture
def image_host(tmp_path):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_bad_rows_name_their_cause_and_the_rest_go_on(batch, answer, tmp_path, image_host):
    image = pictures.noise(30, 30)
    image.save(tmp_path / "a.png")
    bad = {
        "prompt: the cell is empty": {"prompt": " "},
        "prompt: it must be text": {"prompt": [{"role": "user"}]},
        "prompt: the row has both 'prompt' and 'Prompt'": {"prompt": "Hi", "Prompt": "Ho"},
        "prompt: the prompt has": {"prompt": "word " * 9000},
        "image: cannot read \x1b[2Jgone.png: No such file": {"prompt": "Hi", "image": "\x1b[2Jgone.png"},
        "image: it must be a path or a URL, not 7": {"prompt": "Hi", "image": 7},
        f"image {image_host}/gone.png: ": {"prompt": "Hi", "image": f"{image_host}/gone.png"},
    }
    good = [{"prompt": "Hi", "image": f"{image_host}/a.png"}, {"prompt": 12, "image": float("nan")}]
    write_jsonl(tmp_path / "in.jsonl", [*bad.values(), *good])

    summary = batch("in.jsonl")

    *failed, fetched, number = read_jsonl(tmp_path / "out.jsonl")
    assert [row["error"][: len(start)] for row, start in zip(failed, bad, strict=True)] == list(bad)
    assert "404" in failed[-1]["error"]
    assert {(row["generated_text"], row["finish_reason"]) for row in failed} == {(None, None)}
    assert fetched["generated_text"] == answer(pictures.image_part(image), "Hi")
    assert number["generated_text"] == answer("12")
    assert "2 answered, 0 kept from earlier runs, 7 failed" in str(summary)
    assert "row 5: image: cannot read  [2Jgone.png" in str(summary)


def counted_tasks(count, taken):
    prompter = Prompter(["prompt"], None, None, 200)
    for row in range(count):
        taken.append(row)
        yield Task(row, prompter.question({"prompt": f"Row {row}"}))


def test_two_engine_batches_are_in_flight_and_no_more(miniature_llm, tmp_path):
    window, taken, ahead = 2 * miniature_llm.settings.max_batch_size, [], []
    answerer = Answerer(miniature_llm, Work(miniature_llm.settings, {"max_tokens": 1}, tmp_path))

    for finished, _ in enumerate(answerer.answer_all(counted_tasks(window + 20, taken))):
        ahead.append(len(taken) - finished)

    assert ahead == [window] * 21 + list(range(window - 1, 0, -1))


def test_an_interrupt_cancels_the_rows_under_way(miniature_llm, tmp_path):
    def interrupted():
        yield from counted_tasks(20, [])
        raise KeyboardInterrupt

    endless = Work(miniature_llm.settings, {}, tmp_path)  # the miniature would fill its context, for minutes
    with pytest.raises(KeyboardInterrupt):
        list(Answerer(miniature_llm, endless).answer_all(interrupted()))

    miniature_llm.chat([{"role": "user", "content": "Hi"}], **OPTIONS)  # by its end, the counts are up to date
    stats = miniature_llm._stats()
    assert stats.running + stats.waiting <= 1


def test_a_stopped_engine_ends_the_job_and_does_not_fail_each_row(miniature_llm, tmp_path):
    llm = LLM(miniature_llm.settings)
    llm.close()
    answers = Answerer(llm, Work(llm.settings, OPTIONS, tmp_path)).answer_all(counted_tasks(3, []))
    with closing(answers), pytest.raises(EngineError, match="the engine has stopped"):
        next(answers)
