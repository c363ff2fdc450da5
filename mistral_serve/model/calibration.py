"""The decoder's matrices as they are held. Those that we quantize are fitted to the inputs that they will meet."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from mistral_serve.model.activations import NORMS, Activations, product
from mistral_serve.model.tower import Tower
from mistral_serve.model.weights import Weights
from mistral_serve.quant import Matrix, Quantizer
from mistral_serve.schemas.tokens import Prompt

START_TOKEN = 1  # in every family that we serve
DRAWN_PROMPTS, DRAWN_TOKENS = 4, 32


def held_projections(weights: Weights, samples: Sequence[Prompt] = ()) -> Iterator[list[Matrix]]:
    """In the order of `Weights.projections`. With samples, quantizing loses less and takes much longer."""
    if weights.quantizer is None:
        return (parts for _, _, parts in weights.projections())
    return _fitted(weights, weights.quantizer, samples) if samples else _weighed(weights, weights.quantizer)


def drawn_prompts(vocabulary_size: int) -> list[Prompt]:
    """Which inputs are large hardly depends on the text, so tokens at random will do, and need no tokenizer.

    A vocabulary starts with control tokens and bytes, and goes on from the most frequent word to the rarest. So the
    rest is drawn by Zipf's law.
    """
    shares = np.random.RandomState(0).rand(DRAWN_PROMPTS, DRAWN_TOKENS - 1)  # its numbers never change with NumPy
    return [Prompt([START_TOKEN, *row]) for row in (vocabulary_size * 128 ** (shares - 1)).astype(int).tolist()]


def _weighed(weights: Weights, quantizer: Quantizer) -> Iterator[list[Matrix]]:
    # A CPU's sums depend on its number of threads. In float64 they differ by too little to survive `_importance`.
    dtype = torch.float64 if weights.device.type == "cpu" else torch.float32
    original = Activations(weights, _embedded(weights, drawn_prompts(weights.config.vocabulary_size), dtype))
    for layer, role, parts in weights.projections():
        inputs, values = original.inputs(layer, role), [part.expanded() for part in parts]
        original.advance(role, product(inputs, values))
        importance = _importance(inputs)
        yield [
            part if quantizer.holds(part) else quantizer.quantize(own, importance)
            for part, own in zip(parts, values, strict=True)
        ]


def _importance(inputs: Tensor) -> Tensor:
    """Each input's mean square. One that so few tokens left idle still counts for something."""
    squares = inputs.square().mean(dim=0)
    return (squares / squares.median().clamp(min=1e-30) + 0.1).nan_to_num(1, 1).bfloat16().float()


def _fitted(weights: Weights, quantizer: Quantizer, samples: Sequence[Prompt]) -> Iterator[list[Matrix]]:
    """Each matrix reads what the rounded ones before it give, and aims at what the original model would have."""
    embedded = _embedded(weights, samples, torch.float32)
    original, rounded = Activations(weights, embedded), Activations(weights, embedded)
    for layer, role, parts in weights.projections():
        values, inputs = [part.expanded() for part in parts], rounded.inputs(layer, role)
        outputs = product(original.inputs(layer, role), values)
        fitted = quantizer.fit(values, inputs, outputs if role in NORMS else original.stream - rounded.stream + outputs)
        original.advance(role, outputs)
        del outputs  # gigabytes, at the real widths
        rounded.advance(role, product(inputs, [part.expanded() for part in fitted]))
        yield fitted


def _embedded(weights: Weights, prompts: Sequence[Prompt], dtype: torch.dtype) -> list[Tensor]:
    embedded = [rows.to(weights.device, dtype) for rows in weights.embed([prompt.token_ids for prompt in prompts])]
    if any(prompt.images for prompt in prompts):
        tower = Tower(weights)
        tower.build()
        for prompt, rows in zip(prompts, embedded, strict=True):
            for image in prompt.images:
                rows[image.positions] = tower.embed(image.load_pixels())[: len(image.positions)].to(dtype)
    return embedded
