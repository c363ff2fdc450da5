"""Which matmul serves each shape and range of rows: ours, bitsandbytes', or cuBLAS on an expanded copy."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mistral_serve.kernels import Linear
from mistral_serve.kernels.gpu.race import Race
from mistral_serve.quant import Matrix, nf4
from mistral_serve.quant.nf4 import Matrix4bit

BITSANDBYTES, EXPANDED = "bitsandbytes", "expanded"
# The top of each range of rows. Beyond the last lie prompts, for which expanding and cuBLAS is the best there is.
ROW_RANGES = (1, 4, 8, 16, 32, 64)
COPY_MUST_SAVE = 0.1  # of the time, in some range: a copy takes 3.6 times the matrix's memory from the cache
TIMED_BYTES = 128 << 20  # of distinct weights, or the card's own cache would hold them as it never does in a step

Shape = tuple[int, ...]
Matmul = Callable[[Any, Tensor], Tensor]  # of a matrix in the layout that it reads


@dataclass(frozen=True)
class Choice:
    """For one shape, a candidate's name for each of `ROW_RANGES`, and the matmuls of ours that go by those names."""

    names: tuple[str, ...]
    ours: Mapping[str, Matmul]

    def name_for(self, rows: int) -> str:
        return self.names[bisect_left(ROW_RANGES, rows)]

    def linear(self, matrix: Matrix, dtype: torch.dtype) -> Linear:
        linears: dict[str, Linear] = {name: partial(matmul, matrix) for name, matmul in self.ours.items()}
        linears[BITSANDBYTES] = matrix.matmul
        if EXPANDED in self.names:
            linears[EXPANDED] = partial(F.linear, weight=matrix.expanded(dtype))
        by_range = [*(linears[name] for name in self.names), linears.get(EXPANDED, matrix.matmul)]
        return lambda x: by_range[bisect_left(ROW_RANGES, len(x))](x)


class Heat:
    """One shape's race. Random weights will do, since their values don't change a kernel's speed."""

    def __init__(
        self, race: Race, shape: Shape, ours: Mapping[str, Matmul], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.shape, self._race, self._ours, self._dtype = shape, race, ours, dtype
        self._generator = torch.Generator(device).manual_seed(0)
        self.matrix_count = min(math.ceil(TIMED_BYTES / (math.prod(shape) * nf4.BYTES_PER_WEIGHT)), 16)
        self._x = torch.randn(ROW_RANGES[-1], shape[1], generator=self._generator, device=device).to(dtype)

    def ranking(self, rows: int, with_copy: bool) -> dict[str, float]:
        """Seconds for `matrix_count` calls, fastest first."""
        names = [*self._ours, BITSANDBYTES, *([EXPANDED] if with_copy else [])]
        return self._race.ranking(self._job(rows), {name: partial(self._run_all, name, rows) for name in names})

    def choose(self, with_copy: bool) -> Choice:
        """For each range, the fastest candidate that gives the right result at both of its ends."""
        names, lows = [], (1, *(rows + 1 for rows in ROW_RANGES))
        for low, rows in zip(lows, ROW_RANGES, strict=False):
            right = (name for name in self.ranking(rows, with_copy) if self._passes(name, {low, rows}))
            names.append(next(right, BITSANDBYTES))
        return Choice(tuple(names), self._ours)

    def gain_from_copy(self) -> float:
        """The largest share of the time that a copy saves in any range."""
        gains = [0.0]
        for rows in ROW_RANGES:
            seconds = self.ranking(rows, with_copy=True)
            copied = seconds.pop(EXPANDED, math.inf)
            # Only the fastest need be checked, but a wrong kernel's time must not count.
            best = next((time for name, time in seconds.items() if self._passes(name, {rows})), None)
            gains.append(1 - copied / best if best else 0)
        return max(gains)

    def _job(self, rows: int) -> str:
        return f"a {self.shape[0]} x {self.shape[1]} matmul of {rows} rows"

    def _passes(self, name: str, row_counts: set[int]) -> bool:
        if name not in self._ours:
            return True  # the plain paths
        return all(
            self._race.passes(self._job(rows), name, partial(self._run, name, 0, rows), self._expected[:rows])
            for rows in row_counts
        )

    def _run_all(self, name: str, rows: int) -> Tensor:
        return [self._run(name, index, rows) for index in range(self.matrix_count)][-1]

    def _run(self, name: str, index: int, rows: int) -> Tensor:
        x = self._x[:rows]
        if name == EXPANDED:
            return F.linear(x, self._copies[index])
        return self._ours.get(name, Matrix4bit.matmul)(self._matrices[index], x)

    @cached_property
    def _matrices(self) -> list[Matrix4bit]:
        return [nf4.random_matrix(self.shape, self._generator) for _ in range(self.matrix_count)]

    @cached_property
    def _copies(self) -> list[Tensor]:
        return [matrix.expanded(self._dtype) for matrix in self._matrices]

    @cached_property
    def _expected(self) -> Tensor:
        return F.linear(self._x, self._matrices[0].expanded(self._dtype))


def choose_matmuls(heats: list[Heat], copy_bytes: Mapping[Shape, int], room_for_copies: int) -> dict[Shape, Choice]:
    """`copy_bytes` is what copies of all matrices of a shape would take. The room goes to those that gain most."""
    gains = {heat.shape: heat.gain_from_copy() for heat in heats if copy_bytes[heat.shape] <= room_for_copies}
    choices = {}
    for heat in sorted(heats, key=lambda heat: -gains.get(heat.shape, 0)):
        with_copy = gains.get(heat.shape, 0) >= COPY_MUST_SAVE and copy_bytes[heat.shape] <= room_for_copies
        choices[heat.shape] = heat.choose(with_copy)
        if with_copy:
            room_for_copies -= copy_bytes[heat.shape]
    return choices
