"""A job from end to end: check, plan, answer what the journal lacks, write OUTPUT."""

import hashlib
import logging
import os
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice, starmap
from pathlib import Path

from tqdm import tqdm

from mistral_serve.batch import openai_batch
from mistral_serve.batch.answerer import AnswerAll, Answerer, Outcome
from mistral_serve.batch.answers import Answer, Work
from mistral_serve.batch.arguments import Job, shared_request
from mistral_serve.batch.cells import as_text
from mistral_serve.batch.corrections.keeper import Keeper, is_editable
from mistral_serve.batch.earlier_reading import read_differently
from mistral_serve.batch.fingerprint import RowKeys
from mistral_serve.batch.journal import READING, Entry, Journal, Source
from mistral_serve.batch.ledger import Ledger
from mistral_serve.batch.links import Versions, urls_in
from mistral_serve.batch.prompts import Prompter, Question
from mistral_serve.batch.readers import open_input
from mistral_serve.batch.readers.table import Row, Table
from mistral_serve.batch.row_identity import identify
from mistral_serve.batch.sources import add_sources
from mistral_serve.batch.summary import Summary
from mistral_serve.batch.writers import writer_for
from mistral_serve.batch.writers.columns import AddedColumns, Checks
from mistral_serve.batch.writers.result import Result
from mistral_serve.errors import EngineError, InvalidRequest, SetupError
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)


def run(job: Job, settings: Settings, answerer: Answerer) -> Summary:
    """All that can be checked is checked before the answerer starts."""
    request = shared_request(job, settings)
    write_table = writer_for(job)
    table = open_input(job, settings)
    if job.prompt is None and openai_batch.holds_requests(table):
        question_of = openai_batch.RequestReader(job, settings).question
        write_table = openai_batch.write_results
        request = shared_request(replace(job, options={}), settings)  # each line has the job's options as its own
        added = AddedColumns([], None, Checks())
    else:
        added = AddedColumns(table.columns, request.json_schema, Checks(request.confidence, job.sources))
        question_of = Prompter(table.columns, job, settings).question
    work = Work(request, table.folder.absolute(), settings)
    keys = RowKeys(answerer.fingerprint(), request, work.folder, settings)

    with (
        _storage_errors(job),
        closing(Journal(job.output, is_editable(job.output))) as journal,
        closing(Ledger()) as ledger,
    ):
        source = _source(job, table)
        _plan(ledger, table, job, source, question_of, keys)
        reused = _reuse(ledger, journal, work)
        summary = Summary(job.output, reused, table.left_out, ledger.count_outdated())
        added.add_reasoning(ledger.answers())
        keeper = Keeper(journal, ledger, source, is_partial=job.limit is not None)
        other_results = journal.has_other_results(source, reused)
        keeper.read(Result(table, added, ledger.answers), must_place=not other_results)
        if other_results:
            keeper.save()
            kept = journal.set_output_aside()
            log.warning("%s has results that this run will not give again, so it is kept as %s.", job.output, kept)

        if to_do := ledger.count_to_do():
            if reused:
                log.info("Carrying on from %s: %s rows are done, and %s are to do.", journal.path, reused, to_do)
            elif any(journal.entries()):
                log.info("The input, options, settings or model changed, so no earlier answer is used.")
            with answerer.start() as answer_all:
                _collect(answer_all, work, ledger, journal, summary)
            if missing := ledger.count_to_do():
                raise EngineError(f"{missing:,} rows got no answer; run the same command again to carry on")

        if job.sources:
            add_sources(table, job.wanted_columns, work, ledger, journal)
        added.add_reasoning(ledger.answers())
        keeper.read(Result(table, added, ledger.answers))  # again, if it was saved meanwhile
        result = Result(table, added, ledger.answers, keeper.kept)

        def write(path: Path) -> None:
            table.require_unchanged()
            write_table(path, result)
            keeper.prepare_records(result)
            table.require_unchanged()
            keeper.save()

        summary.count(ledger.answers(), keeper.kept)
        summary.edited = journal.write_output(write, source, summary.rows - summary.failed, keeper.seen)
        keeper.save_records()
    return summary


def _source(job: Job, table: Table) -> Source:
    path = os.path.relpath(job.input.resolve(), job.output.parent.resolve())
    return Source(as_text(path), hashlib.sha256(repr(table.state()).encode()).hexdigest()[:32])


def _plan(
    ledger: Ledger, table: Table, job: Job, source: Source, question_of: Callable[[Row], Question], keys: RowKeys
) -> None:
    """Enter each row in the ledger: with its question and its key, or with the reason why it cannot be asked."""
    wanted = job.wanted_columns
    for number, row in enumerate(islice(table.rows(), job.limit), start=1):
        question = None
        if row.error:
            ledger.settle(number, Answer(error=row.error))
        else:
            try:
                key, question = keys.of(question_of(table.as_meant(row)))
                ledger.ask(number, key, question)
            except InvalidRequest as error:
                ledger.settle(number, Answer(error=str(error), code=error.code))
        ledger.name(number, identify(source.path, table, row, question, wanted))


def _reuse(ledger: Ledger, journal: Journal, work: Work) -> int:
    """A key has a file's bytes or its URL, but neither how the bytes are read nor what is behind the URL."""
    versions = Versions(journal.entries())
    versions.ask_hosts((url for _, question in ledger.to_do() for url in urls_in(question.messages)), work.settings)
    earlier = {entry.key for entry in journal.entries() if entry.reading < READING}
    changed = read_differently(ledger.questions(earlier), work.folder, work.settings)

    def holds(entry: Entry) -> bool:
        read_alike = entry.reading >= READING or entry.key not in changed
        return read_alike and entry.holds_for(work.shared) and versions.hold_for(entry)

    return ledger.reuse(journal.entries(), holds)


def _collect(answer_all: AnswerAll, work: Work, ledger: Ledger, journal: Journal, summary: Summary) -> None:
    started = time.monotonic()
    with tqdm(
        initial=summary.reused,
        total=summary.reused + ledger.count_to_do(),
        unit=" rows",
        bar_format="{l_bar}{bar}| {n:,}/{total:,} [{rate_noinv_fmt}, {remaining} left]",
        smoothing=0,  # rows end in bursts, so only the whole run's rate foretells its end
        delay=0,
        miniters=1,
        mininterval=0.2 if sys.stderr.isatty() else 30,  # a night's log stays short
        maxinterval=60,
    ) as progress:

        def keep(row: int, outcome: Outcome) -> None:
            key, question = ledger.asked(row)
            answer = work.answer(question, outcome)
            if not ledger.settle(row, answer):
                return  # a worker that dies has its rows sent again
            if not answer.error:
                limit = work.shared.max_tokens
                journal.record(Entry(row=row, key=key, max_tokens=limit, reading=READING, **dict(answer)))
            summary.asked += 1
            summary.tokens += answer.tokens
            summary.prompt_tokens += answer.prompt_tokens
            progress.update()

        answer_all(starmap(work.task, ledger.to_do()), keep)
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
