"""Where our matmul cannot serve: for each range of rows, the plain way, or cuBLAS on an expanded copy."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from mistral_serve.kernels import Linear
from mistral_serve.kernels.gpu.heat import EXPANDED, Heat, Shape
from mistral_serve.quant import Matrix

ROW_RANGES = (1, 4, 8, 16, 32, 64)  # the top of each. Beyond the last, the plain way expands the matrix for each call.
COPY_MUST_SAVE = 0.1  # of the time, in some range: a copy takes 3.6 times the matrix's memory from the cache


@dataclass(frozen=True)
class Borrowed:
    names: tuple[str, ...]  # for each of ROW_RANGES

    @property
    def extra_rows_are_cheap(self) -> bool:
        """Only bitsandbytes' time grows over the first few rows."""
        return all(self.names[bisect_left(ROW_RANGES, rows)] != "bitsandbytes" for rows in (2, 8))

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
    library = {heat.shape: heat.library for heat in heats}
    gains = {shape: max(_gain_from_copy(each, library[shape]) for each in rankings[shape]) for shape in rankings}
    choices = {shape: Borrowed((name,) * len(ROW_RANGES)) for shape, name in library.items()}
    for shape in sorted(gains, key=gains.__getitem__, reverse=True):
        if gains[shape] >= COPY_MUST_SAVE and copy_bytes[shape] <= room_for_copies:
            choices[shape] = Borrowed(tuple(next(iter(seconds), library[shape]) for seconds in rankings[shape]))
            room_for_copies -= copy_bytes[shape]
    return choices


def _gain_from_copy(seconds: dict[str, float], library: str) -> float:
    return 1 - seconds.get(EXPANDED, math.inf) / seconds[library] if library in seconds else 0
