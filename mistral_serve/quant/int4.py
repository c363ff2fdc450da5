"""What the int4 formats share: a weight is (code - zero) * scale, with a zero and a scale for each group of inputs.

They are served as they are. Each format's own file says how its tensors hold the codes.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import AfterValidator
from torch import Tensor

from mistral_serve.quant.base import Matrix, Reordered, Tensors, WeightFormat

WHOLE_ROW = -1  # as a group's size
LONGEST_RUN = 128


def _usual(size: int) -> int:
    if size != WHOLE_ROW and (size <= 0 or size % 32):
        raise ValueError("it must be a multiple of 32, or -1")
    return size


GroupSize = Annotated[int, AfterValidator(_usual)]


def run_length(group_size: int) -> int:
    """Our kernels hold a zero and a scale, in 32 bits together, for each run of so many inputs."""
    return LONGEST_RUN if group_size == WHOLE_ROW else math.gcd(group_size, LONGEST_RUN)


@dataclass
class MatrixInt4(Matrix):
    packed: Tensor  # uint8 [outputs, inputs / 2]: two neighbours, the first in the low half
    scales: Tensor  # [outputs, groups], of which the last may be short
    zeros: Tensor  # uint8, likewise
    group_size: int

    def __post_init__(self) -> None:
        self.shape = (len(self.packed), 2 * self.packed.shape[1])
        # Kernels get raw pointers, and would read past a short tensor.
        if not self.scales.shape == self.zeros.shape == (self.shape[0], math.ceil(self.shape[1] / self._span)):
            raise ValueError(f"its scales do not fit a matrix of shape {self.shape} in groups of {self.group_size}")
        self.layout = None if self.shape[1] % 64 else "int4"

    def expanded(self, dtype: torch.dtype | None = None) -> Tensor:
        groups, inputs = self.scales.shape[1], self.shape[1]
        codes = F.pad(nibbles(self.packed), (0, groups * self._span - inputs)).unflatten(1, (groups, -1))
        values = codes.sub_(self.zeros[..., None]).view(torch.int8).to(dtype or torch.float32)
        return values.mul_(self.scales[..., None].to(values.dtype)).flatten(1)[:, :inputs]

    def by_run(self) -> tuple[Tensor, Tensor]:
        """Scales and zeros, [outputs, runs]."""
        groups = torch.arange(0, self.shape[1], run_length(self.group_size), device=self.packed.device) // self._span
        return self.scales.index_select(1, groups), self.zeros.index_select(1, groups)

    @property
    def _span(self) -> int:
        return self.shape[1] if self.group_size == WHOLE_ROW else self.group_size


@dataclass
class _InFile(Matrix):
    """Its codes may need shuffling, which a GPU does in no time. So that waits until they are on their device."""

    shape: tuple[int, ...]
    tensors: dict[str, Tensor]
    convert: Callable[[dict[str, Tensor]], Matrix]

    def to(self, device: torch.device) -> Matrix:
        return self.convert({name: tensor.to(device) for name, tensor in self.tensors.items()})

    def expanded(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.convert(self.tensors).expanded(dtype)


class Int4(WeightFormat):
    name, is_packed, needs_config = "int4", True, True
    parts: ClassVar[tuple[str, ...]]  # the tensors of a module, with the codes first
    group_size: GroupSize

    @abstractmethod
    def shape_of(self, codes: Tensor) -> tuple[int, int]: ...

    @abstractmethod
    def convert(self, tensors: dict[str, Tensor]) -> tuple[MatrixInt4, Tensor | None]:
        """The matrix, and each input's group where the file names them."""

    def owns(self, key: str, tensors: Tensors) -> bool:
        module, _, part = key.rpartition(".")
        return part in self.parts and f"{module}.{self.parts[0]}" in tensors

    def weight_key(self, key: str) -> str | None:
        module, _, part = key.rpartition(".")
        return f"{module}.weight" if part == self.parts[0] else None

    def read(self, key: str, tensors: Tensors) -> Matrix:
        module = key.removesuffix("weight")
        own = {part: tensors[module + part] for part in self.parts if module + part in tensors}
        codes = own[self.parts[0]]
        if (codes.dtype, codes.ndim) != (torch.int32, 2):
            raise ValueError(f"its {self.parts[0]} is no matrix of int32")
        return _InFile(self.shape_of(codes), own, lambda moved: _grouped(*self.convert(moved)))

    def stack(self, parts: list[Any]) -> Matrix | None:
        """Projections that read the same input were calibrated on it together, and so have the same order."""
        if all(isinstance(part, Reordered) and torch.equal(part.order, parts[0].order) for part in parts):
            stacked = self.stack([part.matrix for part in parts])
            return stacked and Reordered(stacked, parts[0].order.clone())
        if not all(isinstance(part, MatrixInt4) for part in parts):
            return None
        names = ("packed", "scales", "zeros")
        return replace(parts[0], **{name: torch.cat([getattr(part, name) for part in parts]) for name in names})

    def bytes_per_weight(self, itemsize: int) -> float:
        return 0.5 + 4 / run_length(self.group_size)

    def random_matrix(self, shape: tuple[int, ...], generator: torch.Generator) -> Matrix:
        return random_matrix(shape, self.group_size, generator)


def nibbles(packed: Tensor) -> Tensor:
    """uint8 [rows, codes] from rows of bytes or of words, each from its lowest bits up."""
    pairs = packed.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)


def paired(codes: Tensor) -> Tensor:
    """The reverse of `nibbles`, as bytes."""
    return (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous()


def random_matrix(shape: tuple[int, ...], group_size: int, generator: torch.Generator) -> MatrixInt4:
    """For checking and timing kernels. Its outputs have about the size of its inputs."""
    (outputs, inputs), device = shape, generator.device
    groups = (outputs, 1 if group_size == WHOLE_ROW else math.ceil(inputs / group_size))
    draw = partial(torch.randint, dtype=torch.uint8, generator=generator, device=device)
    scales = (1 + torch.rand(groups, generator=generator, device=device)) / (8 * math.sqrt(inputs))
    return MatrixInt4(draw(256, (outputs, inputs // 2)), scales.half(), draw(16, groups), group_size)


def _grouped(matrix: MatrixInt4, groups: Tensor | None) -> Matrix:
    """With an order of inputs ("act-order"), a group's members lie scattered. They are put side by side."""
    if groups is None or matrix.group_size == WHOLE_ROW:
        return matrix
    in_turn = torch.arange(matrix.shape[1], device=groups.device) // matrix.group_size
    if torch.equal(groups.long(), in_turn):
        return matrix
    rising, order = groups.long().sort(stable=True)
    if not torch.equal(rising, in_turn):
        raise ValueError(f"its order of inputs does not make groups of {matrix.group_size}")
    return Reordered(replace(matrix, packed=paired(nibbles(matrix.packed).index_select(1, order))), order)
