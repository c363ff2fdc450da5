"""Who holds which block of the KV cache. A full block keeps its content after release, for the next equal prefix."""

import hashlib
from array import array
from collections import OrderedDict

from mistral_serve.engine.sequence import Sequence
from mistral_serve.schemas.paging import BLOCK_SIZE


def block_key(sequence: Sequence, index: int) -> bytes:
    """A name for all that a full block's keys and values depend on: its tokens, its pictures, and what came before."""
    of_prompt, own = sequence.shared.block_keys, sequence.block_keys
    for block in range(len(of_prompt) + len(own), index + 1):
        start, end = block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE
        parent = (own or of_prompt or [sequence.prompt.root_key])[-1]
        pictures = b"".join(image.digest for image in sequence.images_within(start, end))
        key = hashlib.sha256(parent + array("q", sequence.token_ids[start:end]).tobytes() + pictures).digest()
        (of_prompt if end <= sequence.prompt_length else own).append(key)
    return of_prompt[index] if index < len(of_prompt) else own[index - len(of_prompt)]


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * (size + 1)
        self._free = OrderedDict.fromkeys(range(1, size + 1))  # the first is the next to be overwritten
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def is_held(self, block: int) -> bool:
        return self._holders[block] > 0

    def allocate(self) -> int:
        block, _ = self._free.popitem(last=False)
        self._forget(block)
        self._holders[block] = 1
        return block

    def share(self, block: int) -> int:
        self._free.pop(block, None)
        self._holders[block] += 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key

    def withdraw(self, blocks: list[int]) -> None:
        """Take blocks out of the prefix cache."""
        for block in blocks:
            self._forget(block)

    def release(self, blocks: list[int]) -> None:
        # From the end, so that a prefix loses its tail before its head.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._key_of)

    def _forget(self, block: int) -> None:
        if block in self._key_of:
            del self._block_of[self._key_of.pop(block)]
