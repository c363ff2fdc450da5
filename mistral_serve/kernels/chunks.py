"""The parts of prompts that one attention call serves, in the forms that it needs. Each is made once for all layers."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mistral_serve.runtime.hardware import upload
from mistral_serve.schemas.paging import blocks_for


class Chunks:
    RUN = 64  # queries that one program of the kernel takes

    def __init__(self, bounds: list[tuple[int, int]], tables: list[list[int]], device: torch.device) -> None:
        """For each chunk, the positions at which it starts and ends, and its sequence's blocks."""
        padded = np.zeros((len(bounds), blocks_for(max(end for _, end in bounds))), np.int64)
        for row, (_, end), table in zip(padded, bounds, tables, strict=True):
            row[: blocks_for(end)] = table[: blocks_for(end)]
        self.bounds, self.tables = bounds, upload(padded, device)

    @cached_property
    def runs(self) -> Tensor:
        """[runs, 4]: each one's chunk, first query, start and end. Those with most to read come first."""
        runs, first = [], 0
        for chunk, (start, end) in enumerate(self.bounds):
            runs += [(chunk, first + at - start, at, min(at + self.RUN, end)) for at in range(start, end, self.RUN)]
            first += end - start
        return upload(sorted(runs, key=lambda run: -run[3]), self.tables.device)

    @cached_property
    def masks(self) -> list[Tensor | None]:
        """None where `is_causal` will do. That aligns with the first key, which is wrong after cached tokens."""
        return [self._mask(start, end) if start else None for start, end in self.bounds]

    def _mask(self, start: int, end: int) -> Tensor:
        if self.tables.device.type == "cpu":
            return torch.arange(end) <= torch.arange(start, end)[:, None]
        # This one only names the shape, so flash attention can take it. Importing it takes seconds.
        from torch.nn.attention.bias import causal_lower_right

        return causal_lower_right(end - start, end)
