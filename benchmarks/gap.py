"""How long a GPU would idle between two steps. The engine and the server are real, and the device only sleeps."""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.resources import files
from statistics import mean
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.server import conversations, http_speed
from mistral_serve import LLM, Settings
from testbed import models
from testbed.server import serving

FIRST_WORD = 1256  # after the control tokens and the bytes
APART = 101  # tokens, between the places at which two answers start in the text


class Step(NamedTuple):
    start: float
    gap: float  # the idle seconds before it
    answers: int
    tokens: int  # that they have so far


class SleepingDevice:
    """In a CUDA graph's place. A launch returns at once, and its step starts when the last one is over.

    Each answer recites part of a text, so guesses are found as often as there. Its words are numbered from FIRST_WORD
    on, and so few logits cost the host only its calls, as on a GPU.
    """

    def __init__(self, text: list[int], seconds: float) -> None:
        import torch

        from mistral_serve.model.batch import decode_inputs

        words = {token_id: word for word, token_id in enumerate(dict.fromkeys(text), FIRST_WORD)}
        self._text, self._logits = [words[token_id] for token_id in text], torch.eye(FIRST_WORD + len(words))
        self._decode_inputs, self._seconds, self._done_at = decode_inputs, seconds, 0.0
        self.reset()

    def reset(self) -> None:
        self._starts: dict[int, int] = {}
        self.steps: list[Step] = []

    def fits(self, rows: int, context: int) -> bool:
        return True

    def run(self, spans: list[Any], token_ids: Any = None) -> Any:
        self._decode_inputs(spans, sum(span.outputs for span in spans))
        start = max(time.perf_counter(), self._done_at)
        self.steps.append(Step(start, start - self._done_at, len(spans), sum(span.start for span in spans)))
        self._done_at = start + self._seconds
        places: list[int] = []
        for span in spans:
            first = self._starts.setdefault(id(span.table), APART * len(self._starts))
            places += range(first + span.start, first + span.end)
        return self._logits[[self._text[place % len(self._text)] for place in places]]

    def mark(self, device: Any) -> Callable[[], None]:
        done_at = self._done_at
        return lambda: time.sleep(max(done_at - time.perf_counter(), 0))


def never(*_: object) -> bool:
    return False


def main() -> None:
    # Here, so that the client's process, which imports this module, stays light.
    from benchmarks.common import hardware_name, print_table
    from mistral_serve.engine import start
    from mistral_serve.entrypoints.http.memory import settle_in
    from mistral_serve.model.runner import Runner
    from mistral_serve.runtime import hardware

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 32, 64])
    parser.add_argument("--step", type=float, default=20, help="in milliseconds (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=400, help="in each answer")
    args = parser.parse_args()
    settings = Settings(model=str(models.miniature()), device="cpu")
    prose = files("mistral_serve.batch").joinpath("samples.txt").read_text(encoding="utf-8")

    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
        LLM(settings) as llm,
        serving(llm) as url,
    ):
        engine: Any = llm._engine.engine
        device = SleepingDevice(llm._admission._codec.vocabulary.encode(prose), args.step / 1000)
        engine.runner.graphs = [device]
        engine.scheduler.guessing = start.guessing_for(settings, "cuda", extra_rows_are_cheap=True)
        settle_in()  # as `serve` does

        def measure(streams: int, runs_ahead: bool, queues_work: bool = True) -> tuple[list[float], float]:
            """The gaps in milliseconds, and the tokens a second while all streams run."""
            device.reset()
            with (
                mock.patch.object(hardware, "mark", device.mark),
                mock.patch.object(Runner, "queues_work", queues_work),
                mock.patch.object(Runner, "can_run_ahead", Runner.can_run_ahead if runs_ahead else never),
            ):
                client.submit(http_speed, url, settings.model, conversations(streams, 0), args.tokens).result()
            steps = [step for step in device.steps if step.answers == streams]
            gaps = [1000 * step.gap for step in steps[1:]]  # the first follows the prompts, which are really computed
            return gaps, (steps[-1].tokens - steps[0].tokens) / (steps[-1].start - steps[0].start)

        rows = []
        for streams in args.streams:
            runs = measure(streams, False, queues_work=False), measure(streams, False), measure(streams, True)
            cells = [f"{mean(gaps):.2f} / {speed / runs[0][1]:.2f}" for gaps, speed in runs]
            rows.append([streams, *cells, f"{mean(map(bool, runs[-1][0])):.0%}"])

    print(f"Steps of {args.step:g} ms, through HTTP, on {hardware_name()}: the mean gap in ms / the relative speed\n")
    ways = ["All chores between steps", "Text sent after the launch", "Ours, also launching ahead"]
    print_table(["Streams", *ways, "Our steps that wait"], rows)


if __name__ == "__main__":
    main()
