"""What a weight format must know. Nothing outside its own file asks which one it has."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch import Tensor

Tensors = Mapping[str, Tensor]  # a checkpoint's, by their keys


class Matrix:
    """A weight as its format holds it: a dataclass of tensors, which may still be views of a mapped file."""

    shape: tuple[int, ...]  # of its values: outputs and inputs, for a projection
    library: ClassVar[str] = "torch"  # whose `matmul` it is, for the log and the metrics

    @property
    def layout(self) -> str | None:
        """The name by which our kernels know its bytes, if any can read them."""
        return None

    def expanded(self, dtype: torch.dtype | None = None) -> Tensor:
        """Its values. With no `dtype`, they are in one that loses nothing."""
        raise NotImplementedError

    def matmul(self, x: Tensor) -> Tensor:
        """`x @ self.T` in the plain way, which serves wherever no kernel does."""
        return F.linear(x, self.expanded(x.dtype))

    def for_inputs_in(self, dtype: torch.dtype) -> "Matrix":
        """The form in which to keep it for `matmul`. A packed one stays packed, and is expanded at each call."""
        return self

    def to(self: Any, device: torch.device) -> "Matrix":
        return replace(self, **{name: part.to(device) for name, part in vars(self).items() if torch.is_tensor(part)})


class WeightFormat(BaseModel):
    """Its fields are those of a config's `quantization_config`, so a variant that fails to validate is refused."""

    name: ClassVar[str]  # for the log, and for the `quantization` setting if we can write it
    title: ClassVar[str]  # for a refusal
    named_by: ClassVar[tuple[str, object]]  # the entry of a `quantization_config` that means this format
    is_packed: ClassVar[bool] = False  # whether it is served as it is stored. Any other is expanded as it is read.

    def owns(self, key: str, tensors: Tensors) -> bool:
        """Whether a tensor is one of its weights, or belongs to one. By the keys alone, as reading may be slow."""
        raise NotImplementedError

    def weight_key(self, key: str) -> str | None:
        """The key that an unquantized model has in place of one that it owns. None for scales and the like."""
        return key

    def read(self, key: str, tensors: Tensors) -> Matrix:
        """The weight of that unquantized key. It raises KeyError or ValueError if the tensors are damaged."""
        raise NotImplementedError

    def stack(self, parts: list[Any]) -> Matrix | None:
        """A packed copy with the rows of all parts. None if it cannot hold them all, and they are then expanded."""
        return None

    def bytes_per_weight(self, itemsize: int) -> float:
        """In memory, given those of the compute type."""
        return itemsize


class Quantizer(WeightFormat):
    """A format that we also write."""

    def quantize(self, values: Tensor, dtype: torch.dtype, device: torch.device) -> Matrix:
        raise NotImplementedError

    def protect_change(self, before: Matrix, after: Tensor, seed: int) -> None:
        """Alter `after` in place, if `quantize` would otherwise undo its small change from `before`."""

    def to_stored(self, key: str, matrix: Any, dtype: torch.dtype) -> dict[str, Tensor]:
        """The tensors that transformers would save for one of its matrices."""
        raise NotImplementedError

    def quantization_config(self, vision_modules: tuple[str, ...], dtype: torch.dtype) -> Any:
        """transformers' own object for it, which leaves those modules and the head unquantized."""
        raise NotImplementedError
