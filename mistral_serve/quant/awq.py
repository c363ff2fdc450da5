"""AWQ, as AutoAWQ saves it. Every tensor is transposed, and a word holds eight outputs."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, model_validator
from torch import Tensor

from mistral_serve.quant.gptq import GptqModelOptions
from mistral_serve.quant.int4 import MatrixInt4, nibbles, paired

Gemm = Annotated[Literal["gemm"], BeforeValidator(lambda name: str(name).lower())]


def _not_llm_awq(backend: str) -> str:
    if backend == "llm-awq":
        raise ValueError("that library packs its codes in another way")
    return backend


class Awq(GptqModelOptions):
    title, named_by = "int4 by AWQ", ("quant_method", "awq")
    parts = ("qweight", "scales", "qzeros")
    version: Gemm = "gemm"
    format: Gemm = "gemm"  # a later name for the same
    backend: Annotated[str, AfterValidator(_not_llm_awq)] = "autoawq"
    zero_point: bool = True  # a symmetric build of AutoRound's or GPTQModel's still stores them, all 8
    pack_method: Literal["reorder"] | None = None  # only Quark names one

    @model_validator(mode="after")
    def _refuse_signed_codes(self) -> "Awq":
        if self.pack_method and not self.zero_point:
            raise ValueError("with a pack_method and no zero_point, its codes may be signed")
        return self

    def shape_of(self, codes: Tensor) -> tuple[int, int]:
        return 8 * codes.shape[1], len(codes)

    def convert(self, tensors: dict[str, Tensor]) -> tuple[MatrixInt4, Tensor | None]:
        codes, zeros = _by_output(tensors["qweight"]), _by_output(tensors["qzeros"])
        return MatrixInt4(paired(codes), tensors["scales"].T, zeros, self.group_size), None


def _by_output(words: Tensor) -> Tensor:
    """A word has its outputs in the order 0 2 4 6 1 3 5 7."""
    return nibbles(words).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).T
