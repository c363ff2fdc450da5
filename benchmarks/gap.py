"""How long a GPU would idle between two steps. The engine and the server are real, and the device only sleeps."""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import mean
from typing import Any
from unittest import mock

from benchmarks.server import conversations, http_speed
from mistral_serve import LLM, Settings
from testbed import models
from testbed.server import serving

WORD = 1100  # the one token that wins, among so few that sampling costs the host only its calls, as on a GPU


class SleepingDevice:
    """In the runner's place. A launch returns at once, and reading the tokens waits until the step's time is over."""

    def __init__(self, decoder: Any, seconds: float) -> None:
        import torch

        from mistral_serve.model.batch import decode_inputs

        self._decode_inputs = decode_inputs
        self.decoder, self.queues_work, self._seconds = decoder, True, seconds
        self.gaps: list[tuple[int, float]] = []  # rows, and the idle seconds before them
        self._done_at, self._logits = 0.0, torch.arange(WORD + 1.0)[None]

    def forward(self, spans: list[Any]) -> Any:
        rows = sum(span.outputs for span in spans)
        if all(span.is_decoding for span in spans):
            self._decode_inputs(spans, rows)
            self.gaps.append((rows, time.perf_counter() - self._done_at))
        self._done_at = time.perf_counter() + self._seconds
        return self._logits.expand(rows, -1)

    def wait(self) -> None:
        time.sleep(max(self._done_at - time.perf_counter(), 0))


def main() -> None:
    # Here, so that the client's process, which imports this module, stays light.
    from benchmarks.common import hardware_name, print_table
    from mistral_serve.engine.sampling import Sample

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 32, 64])
    parser.add_argument("--step", type=float, default=20, help="in milliseconds (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=400, help="in each answer")
    args = parser.parse_args()
    settings = Settings(model=str(models.miniature()), device="cpu", prompt_lookup=False)
    read = Sample.read

    def read_when_done(sample: Sample) -> Any:
        device.wait()
        return read(sample)

    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
        LLM(settings) as llm,
        serving(llm) as url,
        mock.patch.object(Sample, "read", read_when_done),
    ):
        engine: Any = llm._engine.engine
        engine.runner = device = SleepingDevice(engine.runner.decoder, args.step / 1000)

        def gap(streams: int, overlapped: bool) -> str:
            device.gaps, device.queues_work = [], overlapped
            client.submit(http_speed, url, settings.model, conversations(streams, 0), args.tokens).result()
            return f"{1000 * mean(seconds for rows, seconds in device.gaps if rows == streams):.2f}"

        rows = [[streams, gap(streams, False), gap(streams, True)] for streams in args.streams]

    print(f"The mean gap in milliseconds between steps of {args.step:g}, through HTTP, on {hardware_name()}\n")
    print_table(["Streams", "If text were read and sent before the launch", "Ours"], rows)


if __name__ == "__main__":
    main()
