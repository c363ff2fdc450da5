"""Our matmul for one shape: which tiling serves how many rows, and whether it earns its place on this card."""

from dataclasses import dataclass, replace
from statistics import geometric_mean

import torch.nn.functional as F
from torch import Tensor

from mistral_serve.kernels.gpu import packed_matmul
from mistral_serve.kernels.gpu.heat import Heat
from mistral_serve.kernels.gpu.packed_matmul import TILINGS, Tiling
from mistral_serve.kernels.gpu.repacked import Steps
from mistral_serve.runtime import hardware

FUSED_ROWS = 512  # a longer prompt is done sooner by expanding the matrix for cuBLAS


@dataclass(frozen=True)
class Multiplier:
    tilings: tuple[Tiling, ...]  # by rising rows
    splits: int
    counters: Tensor

    @classmethod
    def untuned(cls, heat: Heat) -> "Multiplier":
        splits = packed_matmul.splits_for(heat.shape, hardware.card(heat.device).multiprocessors)
        return cls((), splits, packed_matmul.new_counters(heat.shape, heat.device))

    def alternatives(self, rows: int) -> dict[str, "Multiplier"]:
        """By name, one for each tiling that may serve so many rows."""
        tilings = next(tilings for most, tilings in TILINGS.items() if rows <= most)
        return {f"triton {tiling.outputs} outputs": replace(self, tilings=(tiling,)) for tiling in tilings}

    def of_answers(self, matrix: Steps, x: Tensor) -> Tensor:
        return packed_matmul.packed_matmul(matrix, x, self._tiling(len(x)), self.splits, self.counters)

    def of_prompts(self, matrix: Steps, x: Tensor) -> Tensor:
        if len(x) > FUSED_ROWS:
            return F.linear(x, packed_matmul.expand(matrix))
        return packed_matmul.packed_matmul(matrix, x, self._tiling(len(x)), 1, self.counters)

    def _tiling(self, rows: int) -> Tiling:
        return next((tiling for tiling in self.tilings if rows <= tiling.rows), self.tilings[-1])


def tuned_multiplier(heat: Heat) -> Multiplier | None:
    """For each range of rows, the fastest tiling that is right at both of its ends.

    The weights are held in one order only, so ours serves all rows or none. It must beat the plain way on the whole.
    """
    untuned, leads = Multiplier.untuned(heat), []
    chosen: list[Tiling] = []
    for fewest, most in zip((1, *(most + 1 for most in TILINGS)), TILINGS, strict=False):
        ours = untuned.alternatives(most)
        candidates = {name: heat.ours(each.of_answers) for name, each in ours.items()}
        seconds = heat.ranking(most, candidates | heat.borrowed(with_copy=False))
        plain_seconds = seconds.pop(heat.library, float("inf"))
        right = (name for name in seconds if all(heat.passes(n, name, ours[name].of_answers) for n in (fewest, most)))
        if (best := next(right, None)) is None:
            return None
        chosen += ours[best].tilings
        leads.append(plain_seconds / seconds[best])
    multiplier = replace(untuned, tilings=tuple(chosen))
    right_for_prompts = (heat.passes(rows, "triton", multiplier.of_prompts) for rows in (FUSED_ROWS, FUSED_ROWS + 1))
    return multiplier if geometric_mean(leads) > 1 and all(right_for_prompts) else None
