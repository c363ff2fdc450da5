"""The time that our quantizer takes for layers of the 24B model, beside bitsandbytes'. No disk is read."""

import argparse
import time
from collections import deque
from collections.abc import Callable, Iterable

import torch
from bitsandbytes.functional import quantize_4bit

from benchmarks.common import hardware_name, print_table
from mistral_serve import Settings
from mistral_serve.checkpoint.config import parse_config
from mistral_serve.model.calibration import held_projections
from mistral_serve.model.weights import Weights
from mistral_serve.quant import Matrices
from mistral_serve.runtime import hardware
from mistral_serve.schemas.tokens import Prompt
from testbed import models
from testbed.engines import RandomTensors, random_ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    layers, device = parser.parse_args().layers, hardware.choose_device(Settings())
    source = models.mistral3_config(models.REAL_TEXT | {"num_hidden_layers": layers, "vocab_size": 8192})
    matrices = Matrices(parse_config(source), dict(RandomTensors(source, device, torch.bfloat16)))
    weights = Weights(matrices, device, torch.bfloat16, "nf4")

    def by_bitsandbytes() -> Iterable[object]:
        """In pieces, since on a CPU it takes 20 bytes a value."""
        values = (part.expanded().flatten() for _, _, parts in weights.projections() for part in parts)
        step = 1 << (20 if device.type == "cpu" else 26)
        return (quantize_4bit(piece, blocksize=64, quant_type="nf4") for each in values for piece in each.split(step))

    def row(name: str, work: Callable[[], Iterable[object]]) -> list[str]:
        hardware.synchronize(device)
        began = time.perf_counter()
        deque(work(), maxlen=0)
        hardware.synchronize(device)
        return [name, f"{(time.perf_counter() - began) / layers:.2f}"]

    rows = [row("bitsandbytes", by_bitsandbytes), row("Ours, by default", lambda: held_projections(weights))]
    if device.type == "cuda":
        samples = [Prompt(random_ids(4096, seed, vocabulary=8192)) for seed in range(5)]
        rows.append(row("Ours, calibrated on 20,480 tokens", lambda: held_projections(weights, samples)))
        print(f"The peak of memory was {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
    print(f"{hardware_name()}\n")
    print_table(["", "Seconds a layer"], rows)


if __name__ == "__main__":
    main()
