"""What a run did, for the lines that end it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from mistral_serve.batch.answers import Answer
from mistral_serve.batch.cells import printable
from mistral_serve.batch.writers.columns import CORRECTED_CELLS, NOT_FOUND
from mistral_serve.batch.writers.result import Kept

ERRORS_SHOWN = 5


@dataclass
class Summary:
    output: Path
    reused: int  # rows whose answers came from the journal
    left_out: int = 0  # of a folder's entries
    redone: int = 0  # rows whose saved answers were to something else
    asked: int = 0  # rows that this run gave to the model
    tokens: int = 0  # of their answers
    prompt_tokens: int = 0
    seconds: float = 0
    rows: int = 0
    all_tokens: int = 0  # with those of earlier runs
    all_prompt_tokens: int = 0
    uncounted: int = 0  # answers whose journal line does not give the prompt's length
    failed: int = 0
    cut_short: int = 0
    first_errors: list[str] = field(default_factory=list)
    not_found: int = 0  # rows with a value that their document's text does not hold
    typed: int = 0  # cells and lists that a person has changed or added
    outdated: int = 0  # of those, the ones whose document has changed since
    edited: Path | None = None  # where OUTPUT is kept as the person saved it

    def count(self, answers: Iterable[Answer], kept: Kept | None = None) -> None:
        for row in kept.rows.values() if kept else ():
            self.typed += len(row.typed)
            self.outdated += sum(map(row.is_outdated, row.typed))
        for answer in answers:
            self.rows += 1
            self.not_found += any(source == NOT_FOUND for _, source in answer.sources or ())
            self.all_tokens += answer.tokens
            self.all_prompt_tokens += answer.prompt_tokens
            self.uncounted += not answer.error and not answer.prompt_tokens
            if answer.error:
                self.failed += 1
                if self.failed <= ERRORS_SHOWN:
                    self.first_errors.append(f"row {self.rows:,}: {answer.error}")
            elif answer.finish_reason == "length":
                self.cut_short += 1

    def __str__(self) -> str:
        new = self.rows - self.reused - self.failed
        lines = [
            f"Wrote {self.rows:,} {'row' if self.rows == 1 else 'rows'} to {self.output}: "
            f"{new:,} answered, {self.reused:,} kept from earlier runs, {self.failed:,} failed."
        ]
        if self.redone:
            lines.append(
                f"Redid {self.redone:,} that had a saved answer: the input or an option has changed, or it is "
                "now read differently."
            )
        if self.left_out:
            lines.append(f"Left out {self.left_out:,} of the folder's entries, which are named above.")
        if self.asked:
            lines.append(
                f"That took {self.seconds:,.1f} s: {self.asked / self.seconds:,.2f} rows/s, "
                f"{self.tokens / self.seconds:,.1f} tokens/s."
            )
            lines.append(f"Tokens: {self.prompt_tokens:,} in prompts and {self.tokens:,} in answers.")
        if self.reused:
            lines.append(
                f"Tokens with earlier runs: {'at least ' if self.uncounted else ''}{self.all_prompt_tokens:,} in "
                f"prompts and {self.all_tokens:,} in answers."
            )
        if self.not_found:
            lines.append(f"In {self.not_found:,} of the rows, the model gave a value that the document's text lacks.")
        if self.typed:
            lines.append(f"Kept what you typed in {self.typed:,} of the cells.")
        if self.outdated:
            lines.append(f"Under {self.outdated:,} of them the document has changed since; see `{CORRECTED_CELLS}`.")
        if self.edited:
            lines.append(f"The file as you saved it is now {self.edited}.")
        if self.cut_short:
            lines.append(f"The token limit cut {self.cut_short:,} of the answers short; their finish_reason is length.")
        if self.failed:
            lines.append("OUTPUT has each cause under `error`, and the same command tries only the failed rows again.")
            lines += ["  " + printable(error) for error in self.first_errors]
        return "\n".join(lines)
