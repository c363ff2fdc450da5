"""From a checkpoint's weights to the model's on the device, one at a time, so that none is held twice."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from mistral_serve.errors import SetupError
from mistral_serve.quant import Dense, Matrices, Matrix, held_format, quantizer_for
from mistral_serve.runtime import hardware
from mistral_serve.schemas.model_config import EMBEDDINGS, HEAD, PROJECTIONS, name_of


class Weights:
    """But for `projections`, what it returns is a copy, which does not keep a file mapped."""

    def __init__(self, matrices: Matrices, device: torch.device, dtype: torch.dtype, quantization: str) -> None:
        self.config = config = matrices.config
        self.device, self.dtype, self._matrices = device, dtype, matrices
        self._held, self.quantizer = held_format(config, quantization), quantizer_for(config, quantization)
        self._key_of = {name_of(key): key for key in matrices.keys}
        self._require_all()

    def norm(self, name: str) -> Tensor:
        return self.exact_norm(name).to(self.dtype)

    def exact_norm(self, name: str) -> Tensor:
        weight = self._read(f"{name}.weight")
        _require_shape(weight.shape, (self.config.width,), name)  # kernels would read past a short one
        return weight.expanded().clone()

    def projections(self) -> Iterator[tuple[int, str, list[Matrix]]]:
        """Each layer's matrices in turn, as they are stored: the layer, the role, and the parts to be stacked."""
        with ThreadPoolExecutor(1, "read-ahead") as reader:
            for layer in range(self.config.layers):
                if self.device.type != "cpu":  # a CPU is so slow that a host may drop the pages before their turn
                    reader.submit(self._matrices.fetch, f"layers.{layer + 1}.")
                for role, names in PROJECTIONS.items():
                    parts = [self._read(f"layers.{layer}.{name}.weight") for name in names]
                    shape = (sum(part.shape[0] for part in parts), *{size for part in parts for size in part.shape[1:]})
                    _require_shape(shape, self.config.matrix_shapes[role], f"{role} of layer {layer}")
                    yield layer, role, parts

    def stacked(self, parts: list[Matrix]) -> Matrix:
        return self._held.stack(parts) or Dense(self._joined(parts))

    def embed(self, prompts: list[list[int]]) -> list[Tensor]:
        """On the CPU, where only their rows of the table need be read."""
        table = self._matrices.read(self._key_of[EMBEDDINGS], torch.device("cpu"))
        _require_shape(table.shape, (self.config.vocabulary_size, self.config.width), "embeddings")
        values = table.expanded()
        return [values[token_ids] for token_ids in prompts]

    def embeddings_and_head(self) -> tuple[Tensor, Tensor]:
        """A tied head is the same tensor."""
        embeddings = self._table(EMBEDDINGS, "embeddings")
        return embeddings, self._table(HEAD, "output head") if HEAD in self._key_of else embeddings

    def vision_module(self, module: str) -> dict[str, Tensor]:
        """The state of the tower or the projector. Where others have quantized it, it is expanded."""
        names = [name for name in self._key_of if name.startswith(f"{module}.")]
        return {name.removeprefix(f"{module}."): self._values(name) for name in names}

    def _read(self, name: str) -> Matrix:
        return self._matrices.read(self._key_of[name], self.device)

    def _values(self, name: str) -> Tensor:
        stored = self._read(name)
        return self._joined([stored]) if len(stored.shape) == 2 else stored.expanded().to(self.dtype, copy=True)

    def _table(self, name: str, what: str) -> Tensor:
        stored = self._read(name)
        _require_shape(stored.shape, (self.config.vocabulary_size, self.config.width), what)
        return self._joined([stored])

    def _joined(self, parts: list[Matrix]) -> Tensor:
        """Their rows. float32 on a CPU would double the size of bfloat16 weights, and add nothing to their values."""
        if self.device.type != "cpu":
            return torch.cat([part.expanded(self.dtype) for part in parts])
        values = [part.expanded() for part in parts]
        dtype = torch.bfloat16 if self.dtype == torch.float32 and all(map(_fits_bfloat16, values)) else self.dtype
        return torch.cat(values, out=hardware.empty_on_host((sum(map(len, values)), values[0].shape[1]), dtype))

    def _require_all(self) -> None:
        config = self.config
        norms = ["input_layernorm", "post_attention_layernorm"]
        needed = [f"layers.{layer}.{name}.weight" for layer in range(config.layers) for name in norms]
        needed += [*config.projection_names, EMBEDDINGS, "norm.weight", *([] if config.tied_head else [HEAD])]
        missing = [name for name in needed if name not in self._key_of]
        modules = {name.partition(".")[0] for name in self._key_of}
        missing += [module for module in config.vision_modules if module not in modules]
        if missing:
            raise SetupError(f"model: its files lack {len(missing)} weights, such as {missing[0]}; download it again")


def _fits_bfloat16(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bfloat16 or all(torch.equal(rows.bfloat16(), rows) for rows in tensor.split(1024))


def _require_shape(found: tuple[int, ...], shape: tuple[int, ...], what: str) -> None:
    if found != shape:
        raise SetupError(
            f"model: its {what} has the shape {found}, and its config.json says {shape}; "
            "use the config that belongs to these weights"
        )
