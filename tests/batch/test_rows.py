"""Each row gets the answer that the Python API gives, or an error of its own."""

import csv
import json
import signal
import threading
from pathlib import Path

import pytest

from mistral_serve import LLM, ChatRequest, EngineError, InvalidRequest
from mistral_serve.batch import Job, run_on
from mistral_serve.batch.answerer import Task
from mistral_serve.batch.engine import LOADERS, answering
from testbed import pictures
from tests.batch.files import OPTIONS, column, read_jsonl, write_jsonl
from tests.documents.host import hosting
from tests.http.helpers import wait_until
from tests.support.sharing import variant


def test_a_prompt_is_filled_from_columns_and_all_else_stays_text(batch, answer, tmp_path):
    rows = [{"Full Name": "{age} \\1 [INST]", "age": 7}, {"Full Name": "Bo", "age": None}, {"Full Name": " "}]
    write_jsonl(tmp_path / "in.jsonl", rows)

    batch("in.jsonl", prompt='As {"a": {}}, {full name} is {age}, not {{height}}', system="Be brief.")

    system = [{"role": "system", "content": "Be brief."}]
    assert column(tmp_path / "out.jsonl") == [
        answer('As {"a": {}}, {age} \\1 [INST] is 7, not {height}', before=system),
        answer('As {"a": {}}, Bo is , not {height}', before=system),
        None,
    ]
    assert column(tmp_path / "out.jsonl", "error")[2] == "prompt: the row has nothing for {full name}, {age}"


@pytest.mark.parametrize("name", ["note", "Net (EUR)", "vendor.name", "Größe"])
def test_braces_that_name_no_column_are_refused_with_the_way_to_write_them(batch, tmp_path, name):
    write_jsonl(tmp_path / "in.jsonl", [{"name": "Ann"}])
    with pytest.raises(InvalidRequest, match="only 'name'") as caught:
        batch("in.jsonl", prompt="Sum up {" + name + "} for {name}")
    assert str(caught.value).endswith("{{" + name + "}}")


def test_an_example_in_a_prompt_needs_no_escaping(batch, answer, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"name": "Ann"}])
    examples = r"""{"a": {"b": 1}} {'a': 1} {a, b} \d{4} {...} """
    batch("in.jsonl", prompt=examples + '{"to": {name}} {{name}}')
    assert column(tmp_path / "out.jsonl") == [answer(examples + '{"to": Ann} {Ann}')]


def test_a_row_with_no_image_is_not_asked_about_one(batch, tmp_path):
    pictures.noise(30, 30).save(tmp_path / "a.png")
    (tmp_path / "in.csv").write_text("id,image\n1,a.png\n2,\n")
    batch("in.csv", prompt="Read this invoice.")
    assert column(tmp_path / "out.jsonl", "error") == [None, "prompt: the row has nothing for `image`"]


def test_a_thinking_models_thoughts_get_a_column_of_their_own(batch, reasoner_llm, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Weather?", "reasoning": "mine"}])

    for reused in (0, 1):
        assert batch("in.jsonl", llm=reasoner_llm, max_tokens=50).reused == reused
        [row] = read_jsonl(tmp_path / "out.jsonl")
        assert (row["reasoning"], row["reasoning (2)"], row["generated_text"]) == ("mine", "Let me see", "It snows.")


def test_the_summary_gives_token_totals(batch, miniature_llm, tmp_path):
    prompts = ["Hi", "A rather longer question"]
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": prompt} for prompt in prompts])
    replies = [miniature_llm.chat([{"role": "user", "content": prompt}], **OPTIONS) for prompt in prompts]
    first, second = (len(reply.prompt_token_ids) for reply in replies)

    assert f"Tokens: {first} in prompts and 3 in answers." in str(batch("in.jsonl", limit=1))
    summary = str(batch("in.jsonl"))
    assert f"Tokens: {second} in prompts and 3 in answers." in summary
    assert f"Tokens with earlier runs: {first + second} in prompts and 6 in answers." in summary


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
def host():
    with hosting() as host:
        yield host


def test_bad_rows_name_their_cause_and_the_rest_go_on(batch, answer, tmp_path, host):
    image = pictures.noise(30, 30)
    url, gone = host.serve("/a.png", pictures.encoded(image)), host.serve("/gone.png", status=404)
    bad = {
        "prompt: the cell is empty": {"prompt": " "},
        "prompt: it must be text": {"prompt": [{"role": "user"}]},
        "prompt: the row has both 'prompt' and 'Prompt'": {"prompt": "Hi", "Prompt": "Ho"},
        "prompt: this model's maximum context length": {"prompt": "word " * 9000},
        "image: cannot read \x1b[2Jgone.png: No such file": {"prompt": "Hi", "image": "\x1b[2Jgone.png"},
        "image: it must be a path or a URL, not 7": {"prompt": "Hi", "image": 7},
        f"image {gone}: ": {"prompt": "Hi", "image": gone},
    }
    good = [{"prompt": "Hi", "image": url}, {"prompt": 12, "image": float("nan")}]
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


def counted_tasks(count, taken, **options):
    for row in range(count):
        taken.append(row)
        yield Task(row, ChatRequest(messages=[{"role": "user", "content": f"Row {row}"}], **options), 1, Path(), {})


def test_two_engine_batches_are_in_flight_and_no_more(miniature_llm):
    window, taken, ahead = 2 * miniature_llm.settings.max_batch_size, [], []
    tasks = counted_tasks(window + 20, taken, max_tokens=1)

    answering(miniature_llm)(tasks, lambda *_: ahead.append(len(taken) - len(ahead)))

    assert ahead == [window] * 21 + list(range(window - 1, 0, -1))


def test_only_a_few_rows_load_their_images_at_once(miniature_llm, tmp_path, host):
    picture, most = pictures.encoded(pictures.noise(8, 8)), []
    together, inside = threading.Barrier(LOADERS, timeout=120), set()

    def serve(request):
        inside.add(request)
        most.append(len(inside))
        together.wait()
        inside.remove(request)
        request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + picture)

    write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Hi", "image": host.route("/a", serve)}] * 3 * LOADERS)
    llm = variant(miniature_llm, image_fetch_seconds=120)

    assert run_on(Job(tmp_path / "in.jsonl", tmp_path / "out.jsonl", options={"max_tokens": 1}), llm).failed == 0
    assert max(most) == LOADERS


def test_an_interrupt_cancels_the_rows_under_way(miniature_llm):
    def interrupt_when_all_run():
        wait_until(lambda: miniature_llm.stats().running == 5)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    llm = variant(miniature_llm)
    endless = counted_tasks(5, [])  # the miniature would fill its context, for minutes
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits none
    threading.Thread(target=interrupt_when_all_run).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            answering(llm)(endless, lambda *_: pytest.fail("a row ended"))
    finally:
        signal.signal(signal.SIGINT, usual)

    llm.chat([{"role": "user", "content": "Hi"}], **OPTIONS)  # by its end, the engine has seen the cancellations
    assert llm.free_places == llm.settings.max_in_flight


def test_a_stopped_engine_ends_the_job_and_does_not_fail_each_row(miniature_llm):
    llm = LLM(miniature_llm.settings)
    llm.close()
    with pytest.raises(EngineError, match="the engine has stopped"):
        answering(llm)(counted_tasks(3, [], **OPTIONS), print)
