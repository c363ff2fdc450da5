"""NF4: its size, its form in memory and its form on disk. bitsandbytes defines it.

A matrix is cut, row by row, into blocks of 64 weights. Each block has one scale, and each weight a 4-bit index into
`VALUES`. A byte holds two neighbours, the first in its high half. bitsandbytes takes a block's largest magnitude for
its scale, and calls that `absmax`. Ours are searched for, and may be negative.

bitsandbytes is imported only where it is called: a start on a CPU never needs it, and it takes seconds.
"""

import json
import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mistral_serve.quant.base import Dense, Matrix, Quantizer, Tensors
from mistral_serve.quant.feedback import with_feedback
from mistral_serve.quant.search import Grid

BLOCK = 64
BYTES_PER_WEIGHT = 0.5 + 4 / BLOCK
REPACKED_BYTES_PER_WEIGHT = 0.5 + 2 / BLOCK  # our kernels hold a scale in 16 bits
# Quantiles of the normal distribution. A test holds them to bitsandbytes' own, bit for bit.
VALUES = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
_VALUES_AT_ONCE = 1 << 18  # a CPU's cache holds so many, with what is made of them. A GPU gets 256 times as many.
_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")  # after a key: its description, in JSON

# When it is imported, bitsandbytes advises installing the package `kernels`, for a matmul that ours replaces.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "kernels-community" not in str(record.msg))


@dataclass
class Matrix4bit(Matrix):
    packed: Tensor  # uint8 [outputs * inputs / 2, 1]
    absmax: Tensor  # float32, the scale of each block
    shape: tuple[int, ...]  # outputs, inputs
    blocksize: int = BLOCK  # folders that others quantized may have another, or the type fp4
    quant_type: str = "nf4"
    library = "bitsandbytes"

    def __post_init__(self) -> None:
        # Kernels get raw pointers, and would read past a short tensor or from the wrong device.
        weights = math.prod(self.shape)
        if (self.packed.numel(), self.absmax.numel()) != (math.ceil(weights / 2), math.ceil(weights / self.blocksize)):
            raise ValueError(f"the 4-bit weights or their scales do not fill a matrix of shape {self.shape}")
        if self.absmax.device != self.packed.device or self.absmax.dtype != torch.float32:
            raise ValueError("the scales of 4-bit weights must be float32, on the same device")
        # Our kernels read rows of whole blocks of 64.
        self.layout = "nf4" if (self.quant_type, self.blocksize, self.shape[1] % BLOCK) == ("nf4", BLOCK, 0) else None

    def expanded(self, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or torch.float32
        return _ops().dequantize_4bit(self.packed, self.absmax, self.blocksize, self.quant_type, self.shape, dtype)

    def matmul(self, x: Tensor) -> Tensor:
        return _ops().gemm_4bit(x, self.packed, self.shape, self.absmax, self.blocksize, self.quant_type)


class Nf4(Quantizer):
    name, title, is_packed = "nf4", "4-bit by bitsandbytes", True
    named_by = ("load_in_4bit", True)

    def owns(self, key: str, tensors: Tensors) -> bool:
        return ".weight." in key or any(key + state in tensors for state in _STATES)

    def weight_key(self, key: str) -> str | None:
        return None if ".weight." in key else key

    def read(self, key: str, tensors: Tensors) -> Matrix:
        state = json.loads(bytes(next(tensors[key + name] for name in _STATES if key + name in tensors).tolist()))
        absmax = tensors[f"{key}.absmax"]
        if "nested_offset" in state:  # double quantization gives each matrix its own offset, which stacking cannot keep
            scales = tensors[f"{key}.nested_absmax"].repeat_interleave(state["nested_blocksize"])[: len(absmax)]
            absmax = tensors[f"{key}.nested_quant_map"][absmax.int()] * scales + state["nested_offset"]
        packed = tensors[key].view(torch.uint8).view(-1, 1)
        return Matrix4bit(packed, absmax.float(), tuple(state["shape"]), state["blocksize"], state["quant_type"])

    def stack(self, parts: list[Any]) -> Matrix | None:
        """If each part is whole blocks, every value stays bit for bit the same."""
        if not all(isinstance(part, Matrix4bit) for part in parts):  # some published folders are quantized in part
            return None
        packed, absmax = torch.cat([part.packed for part in parts]), torch.cat([part.absmax for part in parts])
        shape = (sum(part.shape[0] for part in parts), parts[0].shape[1])
        return replace(parts[0], packed=packed, absmax=absmax, shape=shape)

    def bytes_per_weight(self, itemsize: int) -> float:
        return BYTES_PER_WEIGHT

    def random_matrix(self, shape: tuple[int, ...], generator: torch.Generator) -> Matrix:
        return random_matrix(shape, generator)

    def holds(self, matrix: Matrix) -> bool:
        return isinstance(matrix, Matrix4bit) and (matrix.quant_type, matrix.blocksize) == ("nf4", BLOCK)

    def quantize(self, values: Tensor, importance: Tensor) -> Matrix4bit:
        grid, rows = Grid(VALUES, values.device), _pieces(values)
        spread = _blocks(importance.repeat(len(rows[0]), 1))

        def rounded(blocks: Tensor) -> tuple[Tensor, Tensor]:
            scales = grid.scales(blocks, spread[: len(blocks)])
            return grid.codes(blocks, scales), scales

        return _packed((rounded(_blocks(piece)) for piece in rows), values)

    def fit(self, parts: list[Tensor], inputs: Tensor, wanted: Tensor) -> list[Matrix]:
        if inputs.shape[1] % BLOCK:  # a block then spans rows, which feedback cannot follow
            return [self.quantize(part, inputs.square().mean(dim=0)) for part in parts]
        codes, scales = with_feedback(Grid(VALUES, inputs.device), BLOCK, torch.cat(parts).float(), inputs, wanted)
        sizes = [len(part) for part in parts]
        by_part = zip(codes.split(sizes), scales.split(sizes), strict=True)
        return [_packed([rounded], part) for rounded, part in zip(by_part, parts, strict=True)]

    def changed(self, before: Matrix, after: Tensor, seed: int) -> Matrix:
        # Such weights lay on NF4's grid, and an adapter moves them by far less than a step of it. Rounding to the
        # nearest value would put each one back, and so serve the base model.
        if not (isinstance(before, Matrix4bit) and self.holds(before)):
            return Dense(after)
        grid, rows, generator = (
            Grid(VALUES, after.device),
            _pieces(after),
            torch.Generator(after.device).manual_seed(seed),
        )

        def rounded(blocks: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
            """A block keeps its scale, and so its grid, unless a weight has outgrown it."""
            scales = torch.maximum(blocks.abs().amax(dim=1), earlier.abs()).copysign(earlier).bfloat16().float()
            return grid.codes_at_random(blocks, scales[:, None], generator), scales

        return _packed(map(rounded, map(_blocks, rows), before.absmax.split(len(_blocks(rows[0])))), after)

    def to_stored(self, key: str, matrix: Matrix4bit, dtype: torch.dtype) -> dict[str, Tensor]:
        from bitsandbytes.functional import QuantState

        values = torch.tensor(VALUES, dtype=torch.float32)
        state = QuantState(matrix.absmax.cpu(), torch.Size(matrix.shape), values, BLOCK, "nf4", dtype)
        companions = {f"{key}.{name}": part for name, part in state.as_dict(packed=True).items()}
        return {key: matrix.packed.cpu()} | companions

    def quantization_config(self, vision_modules: tuple[str, ...], dtype: torch.dtype) -> Any:
        """Without `model.` before their names, transformers would quantize those modules."""
        from transformers import BitsAndBytesConfig

        # No double quantization: it saves 1 GB of 16, and stacked matrices would need their scales expanded anyway.
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=[*(f"model.{name}" for name in vision_modules), "lm_head"],
        )


def _pieces(values: Tensor) -> tuple[Tensor, ...]:
    """Whole rows that are whole blocks."""
    width, wanted = values.shape[1], _VALUES_AT_ONCE * (1 if values.device.type == "cpu" else 256)
    fewest = BLOCK // math.gcd(BLOCK, width)
    return values.split(fewest * max(wanted // (fewest * width), 1))


def _blocks(rows: Tensor) -> Tensor:
    """float32 [blocks, BLOCK], of which the last is filled with zeros."""
    values = rows.flatten().float()
    return (F.pad(values, (0, -len(values) % BLOCK)) if len(values) % BLOCK else values).view(-1, BLOCK)


def _packed(rounded: Iterable[tuple[Tensor, Tensor]], like: Tensor) -> Matrix4bit:
    """From the codes and the scales of its pieces."""
    packed, absmax = [], []
    for codes, scales in rounded:
        first, second = codes.reshape(-1, 2).unbind(1)
        packed.append(second.add(first, alpha=16))
        absmax.append(scales.flatten())
    return Matrix4bit(torch.cat(packed)[: math.ceil(like.numel() / 2), None], torch.cat(absmax), tuple(like.shape))


def _ops() -> Any:
    import bitsandbytes  # noqa: F401, as importing it registers the operators

    return torch.ops.bitsandbytes


def plainly_expanded(matrix: Matrix4bit) -> Tensor:
    """A matrix in our kernels' layout, in float32 by the format's definition. Slow, and the measure of every kernel."""
    codes = torch.cat([matrix.packed >> 4, matrix.packed & 15], dim=1).view(-1, BLOCK).int()
    values = torch.tensor(VALUES, dtype=torch.float32, device=codes.device)
    return (values[codes] * matrix.absmax[:, None]).view(matrix.shape)


def random_matrix(shape: tuple[int, ...], generator: torch.Generator) -> Matrix4bit:
    """For checking and timing kernels. Its outputs have about the size of its inputs."""
    weights, device = math.prod(shape), generator.device
    packed = torch.randint(256, (weights // 2, 1), dtype=torch.uint8, generator=generator, device=device)
    absmax = (1 + 2 * torch.rand(weights // BLOCK, generator=generator, device=device)) / math.sqrt(shape[1])
    return Matrix4bit(packed, absmax, shape)
