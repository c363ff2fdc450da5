"""A rerun does what is missing and no more, old answers never pass for new ones, and no other file is harmed."""

import json
import os
import shutil
from contextlib import closing, contextmanager

import pytest

from mistral_serve import EngineError, InvalidRequest, Settings
from mistral_serve.batch import Engine, Job, run
from mistral_serve.batch.answerer import Replies
from mistral_serve.batch.journal import Journal
from testbed import pictures
from tests.batch.files import OPTIONS, column, journaled_rows, write_jsonl, write_prompts
from tests.documents.host import hosting

PROMPTS = ["One", "Two", "Three"]


class ModelNeeded(Exception):
    pass


class NoEngine(Engine):
    def start(self):
        raise ModelNeeded


@pytest.fixture
def files(tmp_path):
    write_prompts(tmp_path / "in.jsonl", PROMPTS)
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "out.jsonl.journal"


def test_a_rerun_retries_only_the_failed_rows(batch, answer, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": "One"}, {"prompt": "Two", "image": "late.png"}])
    assert batch("in.jsonl").failed == 1
    image = pictures.noise(30, 30)
    image.save(tmp_path / "late.png")

    summary = batch("in.jsonl")

    assert (summary.reused, summary.asked, summary.failed) == (1, 1, 0)
    assert column(tmp_path / "out.jsonl") == [answer("One"), answer(pictures.image_part(image), "Two")]


def test_a_limit_is_a_start_on_the_whole_job_and_a_finished_job_loads_no_model(batch, answer, files, miniature_llm):
    input, output, _ = files
    batch(input, limit=2)
    assert column(output, "prompt") == PROMPTS[:2]
    assert batch(input).asked == 1
    output.unlink()

    run(Job(input, output, options=OPTIONS), miniature_llm.settings, NoEngine(miniature_llm.settings))

    assert column(output) == [answer(prompt) for prompt in PROMPTS]


def test_a_journal_cut_anywhere_is_carried_on(batch, files):
    input, output, journal = files
    batch(input)
    whole, expected = journal.read_bytes(), output.read_bytes()
    ends = [index + 1 for index, byte in enumerate(whole) if byte == ord("\n")]

    for cut in [0, 9, *(end + shift for end in ends[:-1] for shift in (-1, 0, 1, 30))]:
        output.unlink()
        journal.write_bytes(whole[:cut])

        assert batch(input).reused == sum(end - 1 <= cut for end in ends[1:-1])
        assert output.read_bytes() == expected
        assert batch(input).asked == 0


def test_edited_rows_are_redone_and_moved_ones_are_kept(batch, answer, files):
    input, output, _ = files
    batch(input)
    edited = ["Three", "Two!", "One", "One"]
    write_jsonl(input, [{"prompt": prompt, "note": "new"} for prompt in edited])

    summary = batch(input)

    assert (summary.reused, summary.asked) == (2, 2)
    assert "Redid 1 that had a saved answer" in str(summary)
    assert len(list(input.parent.iterdir())) == 3
    assert column(output) == [answer(prompt) for prompt in edited]


def test_rows_that_ask_the_same_keep_their_own_samples(batch, files):
    input, output, _ = files
    write_prompts(input, ["Hi"] * 6)
    batch(input, temperature=5)
    samples = column(output)

    assert batch(input, temperature=5).asked == 0
    assert column(output) == samples
    assert len(set(samples)) == 6


def test_a_replaced_image_is_noticed_whatever_its_size_and_date(batch, answer, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": "What?", "image": "a.bmp"}])
    for seed in (0, 1):
        image = pictures.noise(30, 30, seed)
        image.save(tmp_path / "a.bmp")
        os.utime(tmp_path / "a.bmp", (0, 0))

        assert batch("in.jsonl").asked == 1
        assert column(tmp_path / "out.jsonl") == [answer(pictures.image_part(image), "What?")]


@pytest.mark.parametrize("header", ["ETag", "Last_Modified"])
def test_a_link_is_redone_when_its_host_reports_a_change_and_kept_when_it_expires(batch, answer, files, header):
    input, output, journal = files
    with hosting() as host:
        for seed in (0, 1):
            image = pictures.noise(30, 30, seed)
            url = host.serve("/a", pictures.encoded(image), **{header: f"version {seed}"})
            write_jsonl(input, [{"prompt": "What?", "image": f"{url}?signature=SECRET"}])
            expected = [answer(pictures.image_part(image), "What?")]

            assert [batch(input).asked for _ in range(2)] == [1, 0]
            assert column(output) == expected

        for expired in ({"status": 403}, {"Content_Type": "text/html"}):
            host.serve("/a", b"<html>Log in", **expired, **{header: "another"})
            assert batch(input).asked == 0
            assert column(output) == expected
        host.route("/a", lambda request: None)  # which hangs up
        assert batch(input).reused == 1
    assert "SECRET" not in journal.read_text()


@pytest.mark.parametrize(
    "change",
    [{"prompt": "Say {prompt}"}, {"system": "Hush."}, {"temperature": 1}, {"max_tokens": 4}, {"json_schema": {}}],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_question_uses_no_old_answer_and_loses_none(batch, files, change, caplog):
    caplog.set_level("INFO", "mistral_serve")
    input, output, _ = files
    batch(input)
    first = output.read_bytes()

    assert batch(input, **change).reused == 0
    assert "no earlier answer is used" in caplog.text
    assert batch(input).asked == 0
    assert output.read_bytes() == first


def test_a_changed_model_uses_no_old_answer(batch, files, miniature_llm, miniature, tmp_path):
    input, output, _ = files
    batch(input)
    copy = shutil.copytree(miniature, tmp_path / "model")

    def rerun(**changes):
        settings = miniature_llm.settings.model_copy(update={"model": str(copy), **changes})
        return run(Job(input, output, options=OPTIONS), settings, NoEngine(settings))

    assert rerun(max_batch_size=2).reused == 3  # the same files elsewhere, and a setting that changes no answer
    for changes in ({"quantization": "nf4"}, {"dtype": "bfloat16"}):
        with pytest.raises(ModelNeeded):
            rerun(**changes)
    next(copy.glob("*.safetensors")).touch()
    with pytest.raises(ModelNeeded):
        rerun()


def test_an_answer_that_ended_by_itself_stands_under_any_limit_that_it_fits(batch, files):
    input, output, journal = files
    write_prompts(input, ["Hi"])
    batch(input, json_schema={"const": "yes, indeed"}, max_tokens=40)
    assert column(output, "finish_reason") == ["stop"]
    tokens = json.loads(journal.read_text().splitlines()[1])["tokens"]

    limits = (None, 80, tokens, tokens - 1)
    assert [batch(input, json_schema={"const": "yes, indeed"}, max_tokens=n).reused for n in limits] == [1, 1, 1, 0]


def test_any_answerer_may_answer_in_any_order_and_fail_single_rows(files, answer, miniature_llm):
    class Backwards:
        def fingerprint(self):
            return ["backwards"]

        @contextmanager
        def start(self):
            def answer_all(tasks, done):
                tasks = list(tasks)[::-1]
                done(tasks[0].row, EngineError("it is busy"))
                for task in tasks[1:]:
                    reply = miniature_llm.submit(task.with_files(Settings())).result()
                    done(task.row, Replies("other", [reply]))

            yield answer_all

    input, output, _ = files
    summaries = [run(Job(input, output, options=OPTIONS), Settings(), Backwards()) for _ in range(2)]

    assert [(summary.reused, summary.failed) for summary in summaries] == [(0, 1), (2, 1)]
    assert column(output) == [answer("One"), answer("Two"), None]
    assert column(output, "error") == [None, None, "it is busy"]


def run_while(happen, job, llm):
    class Disturbed(Engine):
        def start(self):
            happen()
            return super().start()

    return run(job, llm.settings, Disturbed(llm.settings, llm))


def test_an_input_edited_during_the_run_is_not_joined_to_the_wrong_answers(batch, answer, files, miniature_llm):
    input, output, _ = files
    edited = ["Zero", *PROMPTS]
    with pytest.raises(InvalidRequest, match="changed during the run"):
        run_while(lambda: write_prompts(input, edited), Job(input, output, options=OPTIONS), miniature_llm)
    assert sorted(path.name for path in input.parent.iterdir()) == ["in.jsonl", "out.jsonl.journal"]

    assert batch(input).asked == 1
    assert column(output) == [answer(prompt) for prompt in edited]


def test_files_that_swap_contents_during_the_run_never_get_each_others_answers(batch, answer, miniature_llm, tmp_path):
    images = [pictures.noise(30, 30, seed) for seed in range(2)]
    expected = [answer(pictures.image_part(image), "What?") for image in images]

    def save(*names):
        for image, name in zip(images, names, strict=True):
            image.save(tmp_path / name)

    save("a.png", "b.png")
    job = Job(tmp_path, tmp_path / "out.jsonl", "What?", options=OPTIONS)
    run_while(lambda: save("b.png", "a.png"), job, miniature_llm)
    assert column(job.output, "error")[0].startswith("image: a.png changed during the run")
    save("a.png", "b.png")

    batch(".", prompt="What?")

    assert column(job.output) == expected != expected[::-1]


def test_a_file_that_takes_outputs_name_during_the_run_is_left_alone(files, miniature_llm):
    input, output, _ = files
    with pytest.raises(InvalidRequest, match="this job did not write it"):
        run_while(lambda: output.write_text("mine"), Job(input, output, options=OPTIONS), miniature_llm)
    assert output.read_text() == "mine"
    assert sorted(journaled_rows(output)) == [1, 2, 3]


@pytest.mark.parametrize(("name", "prompts"), [("april.jsonl", ["One", "Two"]), ("in.jsonl", ["One", "Four"])])
def test_the_results_of_another_input_are_kept(batch, files, tmp_path, name, prompts, caplog):
    input, output, _ = files
    batch(input)
    march = output.read_bytes()
    write_prompts(tmp_path / name, prompts)
    (tmp_path / "out.earlier-1.jsonl").write_text("February")

    for options in ({}, {"system": "Hush."}, {"limit": 1}, {}):
        batch(name, **options)

    kept = sorted(tmp_path.glob("out.earlier*"))
    assert [path.read_bytes() for path in kept] == [b"February", march]
    assert str(kept[1]) in caplog.text
    assert column(output, "prompt") == prompts


def test_a_folder_that_was_filled_anew_keeps_its_earlier_results(batch, tmp_path):
    outputs = []
    for seed in range(3):
        pictures.noise(30, 30, seed).save(tmp_path / "scan.png")
        assert batch(".", "out.csv", prompt="What?").rows == 1
        outputs.append((tmp_path / "out.csv").read_bytes())
    assert [path.read_bytes() for path in sorted(tmp_path.glob("out.earlier*"))] == outputs[:2]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400])
def test_outputs_mode_stays_and_the_journal_is_no_more_open(batch, files, mode):
    input, output, journal = files
    batch(input)
    journal.chmod(0o666)
    output.chmod(mode)

    batch(input)
    assert [path.stat().st_mode & 0o777 for path in (output, journal)] == [mode, mode | 0o600]
    batch(input.rename(input.with_name("april.jsonl")))
    assert output.stat().st_mode & 0o777 == mode | 0o600


def test_an_output_that_was_edited_is_left_alone(batch, files):
    input, output, _ = files
    batch(input)
    output.write_text("my corrections")
    with pytest.raises(InvalidRequest, match="was edited or replaced"):
        batch(input)
    assert output.read_text() == "my corrections"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("out.jsonl", "mine", "this job did not write it"),
        ("out.jsonl.journal", "Dear diary", "is not a batch journal"),
        ("out.jsonl.journal", '{"format": "mistral-serve batch journal", "version": 2}\n', "version 2.*upgrade"),
    ],
)
def test_files_of_others_are_left_alone(batch, files, tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(InvalidRequest, match=cause):
        batch("in.jsonl")
    assert (tmp_path / name).read_text() == content
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_input_is_never_the_output(batch, files, link):
    input, output, _ = files
    if link:
        link(input, output)
    with pytest.raises(InvalidRequest, match="same file as INPUT"):
        batch(input, output if link else input)
    assert column(input, "prompt") == PROMPTS


def test_two_runs_cannot_share_an_output(batch, files):
    input, output, _ = files
    with closing(Journal(output)), pytest.raises(InvalidRequest, match="another run"):
        batch(input)
    assert batch(input).rows == 3
