"""From a checkpoint's tensors to the model's weights on the device, one at a time, so that none is held twice."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mistral_serve.errors import SetupError
from mistral_serve.quant import nf4
from mistral_serve.quant.nf4 import Matrix4bit
from mistral_serve.runtime import hardware
from mistral_serve.schemas.model_config import EMBEDDINGS, HEAD, PROJECTIONS, ModelConfig, name_of

Matrix = Matrix4bit | Tensor


class Weights:
    """What it returns is a copy, which does not keep a file mapped."""

    def __init__(
        self,
        config: ModelConfig,
        tensors: Mapping[str, Tensor],
        device: torch.device,
        dtype: torch.dtype,
        *,
        quantize: bool,
    ) -> None:
        self.config, self.device, self.dtype, self.quantize = config, device, dtype, quantize
        self._tensors = tensors
        self._key_of = {name_of(key): key for key in tensors if not nf4.is_companion(key)}
        self._require_all()

    def norm(self, name: str) -> Tensor:
        weight = self._expanded(self._stored(f"{name}.weight"))
        _of_shape(weight, (self.config.width,), name)  # kernels get raw pointers, and would read past a short one
        return weight

    def layer_matrix(self, layer: int, role: str) -> Matrix:
        parts = [self._projection(f"layers.{layer}.{name}.weight") for name in PROJECTIONS[role]]
        packed = [part for part in parts if isinstance(part, Matrix4bit)]
        matrix: Matrix
        if len(packed) == len(parts):
            matrix = nf4.stack([part.copied_to(self.device) for part in packed])
        else:  # not quantized, or only in part, as some published folders are
            matrix = torch.cat([self._expanded(part) for part in parts])
        return _of_shape(matrix, self.config.matrix_shapes[role], f"{role} of layer {layer}")

    def embeddings_and_head(self) -> tuple[Tensor, Matrix]:
        """Each in its stored type, if that is no wider than the compute type. A tied head is the same tensor."""
        shape = (self.config.vocabulary_size, self.config.width)
        embeddings = self._narrow(self._stored(EMBEDDINGS))
        _of_shape(embeddings, shape, "embeddings")
        if HEAD not in self._key_of:
            return embeddings, embeddings
        head = self._stored(HEAD)
        head = head.copied_to(self.device) if isinstance(head, Matrix4bit) else self._narrow(head)
        return embeddings, _of_shape(head, shape, "output head")

    def vision_module(self, module: str) -> dict[str, Tensor]:
        """The state of the tower or the projector. Where others have quantized it, it is expanded."""
        names = [name for name in self._key_of if name.startswith(f"{module}.")]
        return {name.removeprefix(f"{module}."): self._expanded(self._stored(name)) for name in names}

    def _stored(self, name: str) -> Matrix:
        key = self._key_of[name]
        try:
            return nf4.from_stored(key, self._tensors) or self._tensors[key]
        except (KeyError, ValueError) as error:
            raise SetupError(f"model: its 4-bit weight {key} is damaged ({error}); download it again") from None

    def _projection(self, name: str) -> Matrix:
        stored = self._stored(name)
        if isinstance(stored, Tensor) and self.quantize and not self.config.stored_in_4_bit:
            return nf4.quantize(stored, self.dtype, self.device)
        return stored

    def _expanded(self, stored: Matrix) -> Tensor:
        if isinstance(stored, Matrix4bit):
            return stored.copied_to(self.device).expanded(self.dtype)
        return stored.to(self.device, self.dtype, copy=True)

    def _narrow(self, stored: Matrix) -> Tensor:
        """float32 on a CPU would double the size of a bfloat16 table, and add nothing to its values."""
        if isinstance(stored, Matrix4bit) or self.device.type != "cpu":
            return self._expanded(stored)
        dtype = torch.bfloat16 if self.dtype == torch.float32 and fits_bfloat16(stored) else self.dtype
        return hardware.empty_on_huge_pages(stored.shape, dtype).copy_(stored)

    def _require_all(self) -> None:
        config = self.config
        in_layer = ["input_layernorm", "post_attention_layernorm", *sum(PROJECTIONS.values(), ())]
        needed = [f"layers.{layer}.{name}.weight" for layer in range(config.layers) for name in in_layer]
        needed += [EMBEDDINGS, "norm.weight", *([] if config.tied_head else [HEAD])]
        missing = [name for name in needed if name not in self._key_of]
        modules = {name.partition(".")[0] for name in self._key_of}
        missing += [module for module in config.vision_modules if module not in modules]
        if missing:
            raise SetupError(f"model: its files lack {len(missing)} weights, such as {missing[0]}; download it again")


def fits_bfloat16(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bfloat16 or all(torch.equal(rows.bfloat16(), rows) for rows in tensor.split(1024))


def _of_shape(matrix: Matrix, shape: tuple[int, ...], what: str) -> Matrix:
    if tuple(matrix.shape) != shape:
        raise SetupError(
            f"model: its {what} has the shape {tuple(matrix.shape)}, and its config.json says {shape}; "
            "use the config that belongs to these weights"
        )
    return matrix
