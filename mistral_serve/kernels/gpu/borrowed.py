"""Where our matmul cannot serve: for each range of rows, bitsandbytes', or cuBLAS on an expanded copy."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from mistral_serve.kernels import Linear
from mistral_serve.kernels.gpu.heat import BITSANDBYTES, EXPANDED, Heat, Shape
from mistral_serve.quant import Matrix

ROW_RANGES = (1, 4, 8, 16, 32, 64)  # the top of each. Beyond the last, bitsandbytes expands the matrix for each call.
COPY_MUST_SAVE = 0.1  # of the time, in some range: a copy takes 3.6 times the matrix's memory from the cache


@dataclass(frozen=True)
class Borrowed:
    names: tuple[str, ...] = (BITSANDBYTES,) * len(ROW_RANGES)

    def linear(self, matrix: Matrix, dtype: torch.dtype) -> Linear:
        if EXPANDED not in self.names:
            return matrix.matmul
        copied: Linear = partial(F.linear, weight=matrix.expanded(dtype))
        by_range = [copied if name == EXPANDED else matrix.matmul for name in (*self.names, EXPANDED)]
        return lambda x: by_range[bisect_left(ROW_RANGES, len(x))](x)


def borrow(heats: list[Heat], copy_bytes: Mapping[Shape, int], room_for_copies: int) -> dict[Shape, Borrowed]:
    """`copy_bytes` is what copies of all matrices of a shape would take. The room goes to those that gain most."""
    rankings = {
        heat.shape: [heat.ranking(rows, heat.borrowed(with_copy=True)) for rows in ROW_RANGES]
        for heat in heats
        if copy_bytes[heat.shape] <= room_for_copies
    }
    gains = {shape: max(map(_gain_from_copy, by_range)) for shape, by_range in rankings.items()}
    choices = {heat.shape: Borrowed() for heat in heats}
    for shape in sorted(gains, key=gains.__getitem__, reverse=True):
        if gains[shape] >= COPY_MUST_SAVE and copy_bytes[shape] <= room_for_copies:
            choices[shape] = Borrowed(tuple(next(iter(seconds), BITSANDBYTES) for seconds in rankings[shape]))
            room_for_copies -= copy_bytes[shape]
    return choices


def _gain_from_copy(seconds: dict[str, float]) -> float:
    return 1 - seconds.get(EXPANDED, math.inf) / seconds[BITSANDBYTES] if BITSANDBYTES in seconds else 0
