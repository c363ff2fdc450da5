"""What a weight format must know. Nothing outside its own file asks which one it has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch import Tensor

Tensors = Mapping[str, Tensor]  # a checkpoint's, by their keys


class Matrix(ABC):
    """A weight as its format holds it: a dataclass of tensors, which may still be views of a mapped file."""

    shape: tuple[int, ...]  # of its values: outputs and inputs, for a projection
    layout: str | None = None  # the name by which our kernels know its bytes, if any can read them
    library: ClassVar[str] = "torch"  # whose `matmul` it is, for the log and the metrics

    @abstractmethod
    def expanded(self, dtype: torch.dtype | None = None) -> Tensor:
        """Its values. With no `dtype`, they are in one that loses nothing."""

    def matmul(self, x: Tensor) -> Tensor:
        """`x @ self.T` in the plain way, which serves wherever no kernel does."""
        return F.linear(x, self.expanded(x.dtype))

    def for_inputs_in(self, dtype: torch.dtype) -> "Matrix":
        """The form in which to keep it for `matmul`. A packed one stays packed, and is expanded at each call."""
        return self

    def to(self: Any, device: torch.device) -> "Matrix":
        parts = {name: part for name, part in vars(self).items() if isinstance(part, Tensor | Matrix)}
        return replace(self, **{name: part.to(device) for name, part in parts.items()})


@dataclass
class Dense(Matrix):
    """Plain values, into which every format expands."""

    values: Tensor

    def __post_init__(self) -> None:
        self.shape = tuple(self.values.shape)
        self.layout = "bfloat16" if self.values.dtype == torch.bfloat16 and self.shape[-1] % 32 == 0 else None

    def expanded(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.values.to(dtype=dtype)

    def for_inputs_in(self, dtype: torch.dtype) -> Matrix:
        return Dense(self.expanded(dtype))


@dataclass
class Reordered(Matrix):
    """A matrix whose columns are held in another order than the inputs come in."""

    matrix: Matrix
    order: Tensor  # the input that each of its columns takes

    def __post_init__(self) -> None:
        self.shape = self.matrix.shape

    def expanded(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.matrix.expanded(dtype).index_select(1, self.order.argsort())


class WeightFormat(BaseModel):
    """Its fields are those of a config's `quantization_config`, so a variant that fails to validate is refused."""

    name: ClassVar[str]  # for the log, and for the `quantization` setting if we can write it
    title: ClassVar[str]  # for a refusal
    named_by: ClassVar[tuple[str, object]]  # the entry of a `quantization_config` that means this format
    is_packed: ClassVar[bool] = False  # whether it is served as it is stored. Any other is expanded as it is read.
    needs_config: ClassVar[bool] = False  # whether its tensors can be read only where the config names it

    @abstractmethod
    def owns(self, key: str, tensors: Tensors) -> bool:
        """Whether a tensor is one of its weights, or belongs to one. By the keys alone, as reading may be slow."""

    def weight_key(self, key: str) -> str | None:
        """The key that an unquantized model has in place of one that it owns. None for scales and the like."""
        return key

    @abstractmethod
    def read(self, key: str, tensors: Tensors) -> Matrix:
        """The weight of that unquantized key. It raises KeyError or ValueError if the tensors are damaged."""

    def stack(self, parts: list[Any]) -> Matrix | None:
        """A packed copy with the rows of all parts. None if it cannot hold them all, and they are then expanded."""
        return None

    def bytes_per_weight(self, itemsize: int) -> float:
        """In memory, given those of the compute type."""
        return itemsize

    def random_matrix(self, shape: tuple[int, ...], generator: torch.Generator) -> Matrix:
        """A packed one, for checking and timing the kernels that read it."""
        raise NotImplementedError


class Quantizer(WeightFormat):
    """A format that we also write."""

    @abstractmethod
    def holds(self, matrix: Matrix) -> bool:
        """Whether a matrix is already as it would write one."""

    @abstractmethod
    def quantize(self, values: Tensor, importance: Tensor) -> Matrix:
        """`importance` is float32, and says for each input what an error in one of its weights costs."""

    @abstractmethod
    def fit(self, parts: list[Tensor], inputs: Tensor, wanted: Tensor) -> list[Matrix]:
        """Quantize the parts of a matrix so that it takes `inputs` [tokens, inputs] nearest to `wanted`."""

    def changed(self, before: Matrix, after: Tensor, seed: int) -> Matrix:
        """`after`, in a form in which quantizing does not undo its small change from `before`."""
        return Dense(after)

    @abstractmethod
    def to_stored(self, key: str, matrix: Any, dtype: torch.dtype) -> dict[str, Tensor]:
        """The tensors that transformers would save for one of its matrices."""

    @abstractmethod
    def quantization_config(self, vision_modules: tuple[str, ...], dtype: torch.dtype) -> Any:
        """transformers' own object for it, which leaves those modules and the head unquantized."""
