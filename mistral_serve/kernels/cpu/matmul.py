"""The C matmuls, as linear layers over tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mistral_serve.kernels import Linear
from mistral_serve.kernels.check import require_close
from mistral_serve.kernels.cpu.library import Library
from mistral_serve.quant import nf4
from mistral_serve.quant.nf4 import Matrix4bit
from mistral_serve.quant.unquantized import Dense
from mistral_serve.runtime import hardware


class Matmuls:
    """Its layers share one scratch space, so they are for one thread at a time."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.by_layout: dict[str | None, Callable[[Any], Linear]] = {"nf4": self.nf4, "bfloat16": self.bfloat16}
        self._scratch = torch.empty(0, dtype=torch.uint8)

    def nf4(self, matrix: Matrix4bit) -> Linear:
        """The layer holds the same 4 bits in another order, so the matrix can go."""
        library, (outputs, inputs) = self.library, matrix.shape
        tiles = hardware.empty_on_huge_pages((library.functions.tiles_bytes(outputs, inputs),), torch.uint8)
        library.run("nf4_pack", [matrix.packed, matrix.absmax.bfloat16(), tiles], outputs, inputs)
        return partial(self._multiply, "nf4_matmul", tiles, outputs, inputs, library.functions.scratch_bytes(1, inputs))

    def bfloat16(self, matrix: Dense) -> Linear:
        outputs, inputs = matrix.shape
        return partial(self._multiply, "bfloat16_matmul", matrix.values, outputs, inputs, inputs * 4)  # in float32

    def check(self) -> None:
        """Against float32, on shapes that fill no tile and no pass of rows evenly."""
        generator = torch.Generator().manual_seed(0)
        matrix, x = nf4.random_matrix((150, 320), generator), torch.randn(71, 320, generator=generator)
        exact = nf4.plainly_expanded(matrix)
        require_close(self.nf4(matrix)(x), x @ exact.T)
        require_close(self.bfloat16(Dense(exact.bfloat16()))(x), x @ exact.T)

    def _multiply(self, kernel: str, weights: Tensor, outputs: int, inputs: int, row_scratch: int, x: Tensor) -> Tensor:
        """A step calls this hundreds of times, and even a `to` that changes nothing takes microseconds."""
        if x.dtype != self.library.dtype:
            return self._multiply(kernel, weights, outputs, inputs, row_scratch, x.to(self.library.dtype)).to(x.dtype)
        rows, width = x.shape
        if width != inputs:  # C would read past its end
            raise ValueError(f"a matrix with {inputs} inputs was given {width}")
        if self._scratch.nbytes < rows * row_scratch:
            self._scratch = torch.empty(rows * row_scratch, dtype=torch.uint8)
        y = x.new_empty(rows, outputs)
        self.library.run(kernel, [weights, x, y, self._scratch], rows, outputs, inputs)
        return y
