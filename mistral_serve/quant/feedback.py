"""Rounding with error feedback, after GPTQ: the weights that are still to be rounded make up for those that were.

With the inputs' moments factored as L @ L.T, the error of the outputs is that of the weights times L. Row i of L
reaches only the columns up to i, so the weights are rounded from the last input to the first, with no inverse needed.
"""

import math

import torch
from torch import Tensor

from mistral_serve.quant.search import Grid


def with_feedback(grid: Grid, block: int, weight: Tensor, inputs: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [outputs, inputs] and scales [outputs, blocks] of a matrix that takes `inputs` nearest to `wanted`."""
    squares = inputs.square().mean(dim=0)
    order = _least_first(squares, block)
    factor, aims = _factor_and_aims(weight.T[order], inputs[:, order], squares[order], wanted)
    importance = factor.diagonal().square()
    factor /= factor.diagonal().clone()

    codes, errors = torch.empty_like(aims, dtype=torch.uint8), torch.empty_like(aims)  # [inputs, outputs]
    scales = aims.new_empty(len(aims) // block, len(weight))
    for end in range(len(aims), 0, -block):
        own = slice(end - block, end)
        carried = factor[end:, own].T @ errors[end:]
        ideal = aims[own] + torch.linalg.solve_triangular(factor[own, own].T, carried, upper=True)
        scale = grid.scales(ideal.T.contiguous(), importance[own].repeat(len(weight), 1))[:, 0]
        codes[own], scales[end // block - 1] = _round_in_turn(grid, ideal, scale, factor[own, own]), scale
        errors[own] = aims[own] - grid.values[codes[own].int()] * scale
    return codes[order.argsort()].T, scales[order[::block].argsort()].T


def _least_first(squares: Tensor, block: int) -> Tensor:
    """Blocks stay together, so that each one's scale can be chosen after the feedback has reached it."""
    by_block = squares.view(-1, block)
    blocks = by_block.sum(dim=1).argsort(stable=True)
    return (blocks[:, None] * block + by_block[blocks].argsort(dim=1, stable=True)).flatten()


def _factor_and_aims(columns: Tensor, inputs: Tensor, squares: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """L, and the weights that would give what is wanted if none were rounded. It uses up `columns` and `inputs`."""
    tokens, width = inputs.shape
    missing = (inputs @ columns).neg_().add_(wanted)  # what earlier matrices lost by their rounding
    # The fewer the tokens, the more of the correlations are chance, so the more each input is taken by itself.
    damping = 0.5 * math.sqrt(width / tokens)
    sizes = ((1 + damping) * squares + 0.01 * squares.median() + 1e-20).sqrt()[:, None]
    # A few inputs are huge, and float32 can factor their moments only as correlations.
    scaled = inputs.T.div_(sizes)
    factor = torch.linalg.cholesky((scaled @ scaled.T).div_(tokens).fill_diagonal_(1))
    columns += torch.cholesky_solve((scaled @ missing).div_(tokens), factor).div_(sizes)
    return factor.mul_(sizes), columns


def _round_in_turn(grid: Grid, ideal: Tensor, scale: Tensor, factor: Tensor) -> Tensor:
    codes, errors = torch.empty_like(ideal, dtype=torch.uint8), torch.zeros_like(ideal)
    for at in reversed(range(len(ideal))):
        codes[at] = grid.codes(torch.addmv(ideal[at], errors[at:].T, factor[at:, at]), scale)
        torch.addcmul(ideal[at], grid.values.index_select(0, codes[at].int()), scale, value=-1, out=errors[at])
    return codes
