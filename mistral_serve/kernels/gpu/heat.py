"""One shape's part in the race. Random weights will do, since their values don't change a kernel's speed."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mistral_serve.kernels.gpu.race import Race
from mistral_serve.kernels.gpu.repacked import Repacked, Steps
from mistral_serve.kernels.gpu.repacked_int4 import RepackedInt4
from mistral_serve.quant import Matrix, WeightFormat

# By the name of each format that has candidates to race: our order for it, and whose its plain matmul is.
RACED: dict[str, tuple[type[Steps], str]] = {"nf4": (Repacked, "bitsandbytes"), "int4": (RepackedInt4, "torch")}
EXPANDED = "expanded"
TIMED_BYTES = 128 << 20  # of distinct weights, or the card's own cache would hold them as it never does in a step

Shape = tuple[int, ...]
Matmul = Callable[[Any, Tensor], Tensor]  # of a matrix in the form that it reads


class Candidate(NamedTuple):
    matmul: Matmul
    matrices: Callable[[], list[Any]]  # made only if it has to run


class Heat:
    def __init__(self, race: Race, held: WeightFormat, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        self.shape, self.device, self.dtype, self._race = shape, device, dtype, race
        self._held, (self._kind, self.library) = held, RACED[held.name]
        self._generator = torch.Generator(device).manual_seed(0)
        self.matrix_count = min(math.ceil(TIMED_BYTES / (math.prod(shape) * held.bytes_per_weight(2))), 16)

    def ours(self, matmul: Matmul) -> Candidate:
        return Candidate(matmul, lambda: self._repacked)

    def borrowed(self, with_copy: bool) -> dict[str, Candidate]:
        candidates = {self.library: Candidate(lambda matrix, x: matrix.matmul(x), lambda: self._matrices)}
        if with_copy:
            candidates[EXPANDED] = Candidate(lambda copy, x: F.linear(x, copy), lambda: self._copies)
        return candidates

    def ranking(self, rows: int, candidates: Mapping[str, Candidate]) -> dict[str, float]:
        """Seconds for `matrix_count` calls, fastest first."""
        x = self._noise(rows)

        def run_all(candidate: Candidate) -> Tensor:
            return [candidate.matmul(matrix, x) for matrix in candidate.matrices()][-1]

        return self._race.ranking(self._job(rows), {name: partial(run_all, each) for name, each in candidates.items()})

    def passes(self, rows: int, name: str, matmul: Matmul) -> bool:
        """Whether one of ours gives the right result."""
        x = self._noise(rows)
        expected = F.linear(x, self._matrices[0].expanded(self.dtype))
        return self._race.passes(self._job(rows), name, lambda: matmul(self._repacked[0], x), expected)

    def _job(self, rows: int) -> str:
        return f"a {self.shape[0]} x {self.shape[1]} matmul of {rows} rows"

    def _noise(self, rows: int) -> Tensor:
        return torch.randn(rows, self.shape[1], generator=self._generator, device=self.device).to(self.dtype)

    @cached_property
    def _matrices(self) -> list[Matrix]:
        return [self._held.random_matrix(self.shape, self._generator) for _ in range(self.matrix_count)]

    @cached_property
    def _repacked(self) -> list[Steps]:
        return [self._kind.of(matrix, self.dtype) for matrix in self._matrices]

    @cached_property
    def _copies(self) -> list[Tensor]:
        return [matrix.expanded(self.dtype) for matrix in self._matrices]
