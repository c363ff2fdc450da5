"""Rounding to a table of values, with a scale for each block that is searched for, and not just its largest magnitude.

It is plain torch, with no sum whose order may vary, so it serves every device and gives the same bytes each time.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# The scales that are tried, over a block's largest magnitude. A table that is not symmetric is another one if negated.
STRETCHES = [sign * size for sign in (1, -1) for size in (0.8, 0.86, 0.92, 0.96, 1.0, 1.05, 1.11, 1.2)]
# A lookup among so many points from -1 to 1 stands in for finding the nearest value, which takes ten times as long.
COARSE, FINE = 257, 8193


class Grid:
    def __init__(self, values: tuple[float, ...], device: torch.device) -> None:
        """`values` rise from -1 to 1."""
        table = torch.tensor(values)
        edges = (table[1:] + table[:-1]) / 2
        tried = table[torch.bucketize(torch.linspace(-1, 1, COARSE)[:, None] / torch.tensor(STRETCHES), edges)]
        self.values, self._tried, self._squares = table.to(device), tried.to(device), tried.square().to(device)
        self._codes = torch.bucketize(torch.linspace(-1, 1, FINE), edges).to(device, torch.uint8)

    def scales(self, blocks: Tensor, importance: Tensor) -> Tensor:
        """[blocks, 1]: for each, the scale with the least squared error, where `importance` weighs each weight's."""
        points = _points(blocks, blocks.abs().amax(dim=1, keepdim=True), COARSE)
        # A bag sums table rows over a block, so two passes give the least-squares fit for all stretches at once.
        products = F.embedding_bag(points, self._tried, mode="sum", per_sample_weights=importance * blocks)
        squares = F.embedding_bag(points, self._squares, mode="sum", per_sample_weights=importance)
        scales = products / squares.clamp_(min=1e-30)
        best = scales.gather(1, (scales * products).argmax(dim=1, keepdim=True))
        return best.bfloat16().float()  # as our kernels hold it

    def codes(self, weights: Tensor, scales: Tensor) -> Tensor:
        """uint8: the index of each weight's nearest value."""
        return self._codes.index_select(0, _points(weights, scales, FINE).flatten()).view(weights.shape)

    def codes_at_random(self, weights: Tensor, scales: Tensor, generator: torch.Generator) -> Tensor:
        """The value below or the one above, with odds that leave each weight's mean where it was."""
        scaled = (weights / scales).nan_to_num_()
        above = torch.bucketize(scaled, self.values).clamp_(1, len(self.values) - 1)
        low, high = self.values[above - 1], self.values[above]
        chance = torch.rand(weights.shape, generator=generator, device=weights.device)
        return torch.where(chance < (scaled - low) / (high - low), above, above - 1).to(torch.uint8)


def _points(weights: Tensor, scales: Tensor, count: int) -> Tensor:
    """A block of zeros has no scale, and a damaged one no number. Their scales carry that, whatever the codes are."""
    middle = count // 2
    return (weights * (middle / scales)).add_(middle + 0.5).nan_to_num_(middle).clamp_(0, count - 1).int()
