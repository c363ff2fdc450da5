"""A job from end to end: check, plan, answer what the journal lacks, write OUTPUT."""

import logging
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from mistral_serve.batch import openai_batch
from mistral_serve.batch.answers import Answer, AnswerAll, Answerer, Task, Work
from mistral_serve.batch.arguments import WRITERS, Job, check_output, open_input, shared_request
from mistral_serve.batch.fingerprint import job_key, row_key
from mistral_serve.batch.journal import Entry, Journal
from mistral_serve.batch.ledger import Ledger
from mistral_serve.batch.local_files import LocalFiles
from mistral_serve.batch.prompts import Prompter, Question
from mistral_serve.batch.readers.table import Row, Table
from mistral_serve.batch.summary import Summary
from mistral_serve.batch.writers.columns import AddedColumns
from mistral_serve.batch.writers.files import Result
from mistral_serve.errors import EngineError, InvalidRequest, SetupError
from mistral_serve.settings import Settings

if TYPE_CHECKING:
    from mistral_serve.llm import LLM

log = logging.getLogger(__name__)

Engines = Callable[[Work], AbstractContextManager[AnswerAll]]  # loads the model, here or on a cluster


@contextmanager
def _own_engine(work: Work) -> Iterator[AnswerAll]:
    from mistral_serve.llm import LLM

    with LLM(work.settings) as llm:
        yield Answerer(llm, work).answer_all


def run_on(job: Job, llm: "LLM") -> Summary:
    """Run a job on a model that is already loaded."""
    return run(job, llm.settings, lambda work: nullcontext(Answerer(llm, work).answer_all))


def run(job: Job, settings: Settings, engines: Engines = _own_engine) -> Summary:
    """All that can be checked is checked before `engines` loads a model, and with no row to do it loads none."""
    request = shared_request(job, settings)
    check_output(job)
    table = open_input(job, settings)
    if job.prompt is None and openai_batch.holds_requests(table):
        openai_batch.check_job(job)
        question_of = openai_batch.RequestReader(job.system, job.options, settings).question
        write_table = openai_batch.write_results
        # Each request now has the job's options as its own.
        job = replace(job, options={})
        request = shared_request(job, settings)
        added = AddedColumns([], None, confidence=False)
    else:
        added = AddedColumns(table.columns, request.json_schema, request.confidence)
        question_of = Prompter(table.columns, job.prompt, job.system, settings).question
        write_table = WRITERS[job.output.suffix.lower()]
    work = Work(settings, job.options, table.folder.absolute())
    shared_key = job_key(settings, request.model_copy(update={"confidence": False}))  # scoring changes no answer

    with _storage_errors(job), closing(Journal(job.output)) as journal, closing(Ledger()) as ledger:
        _plan(ledger, table, job.limit, question_of, shared_key, work)
        reused = ledger.reuse(entry for entry in journal.entries() if entry.holds_for(request))
        summary = Summary(job.output, reused, table.left_out)

        if to_do := ledger.count_to_do():
            if reused:
                log.info("Carrying on from %s: %s rows are done, and %s are to do.", journal.path, reused, to_do)
            elif any(journal.entries()):
                log.info("The input, options, settings or model changed, so no earlier answer is used.")
            with engines(work) as answer_all:
                _collect(answer_all, to_do, ledger, journal, request.max_tokens, summary)
            if missing := ledger.count_to_do():
                raise EngineError(f"{missing:,} rows got no answer; run the same command again to carry on")

        def write(path: Path) -> None:
            table.require_unchanged()
            write_table(path, Result(table, added, ledger.answers))
            table.require_unchanged()

        if any(answer.reasoning for answer in ledger.answers()):
            added.add_reasoning()
        journal.write_output(write)
        summary.count(ledger.answers())
    return summary


def _plan(
    ledger: Ledger, table: Table, limit: int | None, question_of: Callable[[Row], Question], shared_key: str, work: Work
) -> None:
    """Enter each row in the ledger: with its question and its key, or with the reason why it cannot be asked."""
    files = LocalFiles(work.folder, work.settings)
    for number, row in enumerate(islice(table.rows(), limit), start=1):
        if row.error:
            ledger.settle(number, Answer(error=row.error))
            continue
        try:
            question = question_of(table.as_meant(row))
            key = row_key(shared_key + openai_batch.options_as_text(question), files.for_key(question.messages))
            ledger.ask(Task(number, question), key)
        except InvalidRequest as error:
            ledger.settle(number, Answer(error=str(error), code=error.code))


def _collect(
    answer_all: AnswerAll, to_do: int, ledger: Ledger, journal: Journal, max_tokens: int | None, summary: Summary
) -> None:
    started = time.monotonic()
    with tqdm(
        initial=summary.reused,
        total=summary.reused + to_do,
        unit=" rows",
        bar_format="{l_bar}{bar}| {n:,}/{total:,} [{rate_noinv_fmt}, {remaining} left]",
        smoothing=0,  # rows end in bursts, so only the whole run's rate foretells its end
        delay=0,
        miniters=1,
        mininterval=0.2 if sys.stderr.isatty() else 30,  # a night's log stays short
        maxinterval=60,
    ) as progress:

        def keep(row: int, answer: Answer) -> None:
            if not ledger.settle(row, answer):
                return  # a worker that dies has its rows sent again
            if not answer.error:
                journal.record(Entry.of(answer, row, ledger.key(row), max_tokens))
            summary.asked += 1
            summary.tokens += answer.tokens
            summary.prompt_tokens += answer.prompt_tokens
            progress.update()

        answer_all(ledger.to_do(), keep)
    summary.seconds = time.monotonic() - started


@contextmanager
def _storage_errors(job: Job) -> Iterator[None]:
    again = "Once that is mended, the same command carries on"
    try:
        yield
    except OSError as error:
        cause = f"{error.filename or job.output}: {error.strerror}" if error.strerror else error
        raise SetupError(f"{cause}. {again}") from error
    except sqlite3.OperationalError as error:
        raise SetupError(f"the scratch file in the temporary folder (TMPDIR) failed: {error}. {again}") from error
