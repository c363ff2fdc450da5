"""Each of the 24B model's matmuls on a GPU: the share of the card's bandwidth at which it reads its weights."""

import math
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import torch

from benchmarks.common import hardware_name, print_table, read_bandwidth
from mistral_serve import Settings
from mistral_serve.checkpoint.config import parse_config
from mistral_serve.kernels.gpu.heat import EXPANDED, Heat
from mistral_serve.kernels.gpu.multiplier import Multiplier
from mistral_serve.kernels.gpu.race import Race
from mistral_serve.kernels.gpu.surroundings import prepare_for_triton
from mistral_serve.quant import nf4
from mistral_serve.quant.gptq import Gptq
from mistral_serve.runtime import hardware
from testbed import models


def shares(heat: Heat, rows: int, bandwidth: float) -> list[str]:
    """Every candidate is credited with the 4-bit bytes, so that a larger share is a shorter time."""
    tilings = Multiplier.untuned(heat).alternatives(rows)
    candidates = {name: heat.ours(each.of_answers) for name, each in tilings.items()}
    seconds = heat.ranking(rows, candidates | heat.borrowed(with_copy=True))
    ours = next((name for name in seconds if name.startswith("triton")), "none ran")
    least = heat.matrix_count * math.prod(heat.shape) * nf4.REPACKED_BYTES_PER_WEIGHT / bandwidth
    names = (ours, heat.library, EXPANDED)
    return [*(f"{least / seconds[name]:.0%}" if name in seconds else "failed" for name in names), ours]


def main() -> None:
    settings = Settings(device="cuda")
    device = hardware.choose_device(settings)
    dtype, bandwidth, table = hardware.choose_dtype(settings, device), read_bandwidth(device), []
    prepare_for_triton(settings)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        shapes = parse_config(models.mistral3_config()).matrix_shapes
        for held, role in product([nf4.Nf4(), Gptq(bits=4, group_size=128)], shapes):
            race = Race(Path(scratch) / "none", partial(hardware.seconds_of, device=device, as_graph=True))
            heat = Heat(race, held, shapes[role], device, dtype)
            table += [[held.name, role, rows, *shares(heat, rows, bandwidth)] for rows in (1, 8, 32, 64)]
    print(f"{hardware_name()}, on which a plain sum reads {bandwidth / 1e9:,.0f} GB/s\n")
    print_table(["Format", "Matrix", "Rows", "Ours", "The plain way", "Expanded copy", "Our best tiling"], table)


if __name__ == "__main__":
    main()
