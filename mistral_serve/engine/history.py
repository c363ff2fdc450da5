"""What the penalties need to know of a sequence's tokens."""

from typing import NamedTuple

import numpy as np


class History(NamedTuple):
    """The distinct tokens among a sequence's first `length`, each with how often the reply has used it."""

    token_ids: np.ndarray
    counts: np.ndarray
    length: int

    @classmethod
    def of_prompt(cls, prompt: list[int]) -> "History":
        token_ids = np.unique(np.array(prompt, dtype=np.int64))
        return cls(token_ids, np.zeros(len(token_ids), dtype=np.float32), len(prompt))

    def after(self, replied: list[int]) -> "History":
        if not replied:
            return self
        token_ids, counts, length = self.token_ids, self.counts.copy(), self.length
        for token_id in replied:
            index = int(np.searchsorted(token_ids, token_id))
            if index == len(token_ids) or token_ids[index] != token_id:
                token_ids, counts = np.insert(token_ids, index, token_id), np.insert(counts, index, 0)
            counts[index] += 1
            length += 1
        return History(token_ids, counts, length)
