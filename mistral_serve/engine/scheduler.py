"""Which tokens the next forward pass computes. Plain Python, with no tensors."""

import time
from collections import deque

from mistral_serve.engine.blocks import BLOCK_SIZE, BlockPool, block_key, blocks_for
from mistral_serve.engine.sequence import Chunk, Sequence

# With the real token that makes 5 rows, the most for which bitsandbytes keeps every matmul in 4-bit on an A100.
MAX_DRAFTS = 4


class Scheduler:
    def __init__(
        self, pool: BlockPool, *, max_batch_size: int, tokens_per_step: int, prefix_cache: bool, prompt_lookup: bool
    ) -> None:
        self.pool, self.max_batch_size, self.tokens_per_step = pool, max_batch_size, tokens_per_step
        self.prefix_cache, self.prompt_lookup = prefix_cache, prompt_lookup
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0

    def plan(self, *, prefill: bool = True) -> list[Chunk]:
        """One token for each answer under way, and up to `tokens_per_step` tokens of prompts."""
        self._grow_or_preempt()
        if prefill:
            self._admit()
        chunks = [Chunk(s, s.computed, 1, self._drafts(s)) for s in self.running if s.decoding]
        budget = self.tokens_per_step if prefill else 0
        # Fewest pending tokens first, so that a short question does not wait behind a long document.
        for sequence in sorted((s for s in self.running if not s.decoding), key=lambda s: s.pending):
            if length := min(sequence.pending, budget):
                chunks.append(Chunk(sequence, sequence.computed, length))
                budget -= length
        return chunks

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """Record that more tokens are in the cache."""
        before = sequence.computed
        sequence.computed += tokens
        if self.prefix_cache:
            for index in range(before // BLOCK_SIZE, sequence.computed // BLOCK_SIZE):
                self.pool.publish(sequence.blocks[index], block_key(sequence, index))

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.features = [], 0, {}

    def _grow_or_preempt(self) -> None:
        """Find room for each sequence's newest token. If there is none, the youngest gives way and is recomputed."""
        for sequence in list(self.running):
            while sequence.blocks and not self._reserve(sequence, len(sequence.token_ids)):
                youngest = self.running[-1]
                self.remove(youngest)
                self.waiting.appendleft(youngest)
                self.preemptions += 1

    def _reserve(self, sequence: Sequence, tokens: int) -> bool:
        missing = blocks_for(tokens) - len(sequence.blocks)
        if missing > self.pool.free:
            return False
        sequence.blocks += [self.pool.allocate() for _ in range(missing)]
        return True

    def _admit(self) -> None:
        for sequence in list(self.waiting):
            if len(self.running) == self.max_batch_size:
                return
            cached = self._cached_blocks(sequence)
            if self._is_being_computed(sequence, len(cached)):
                continue
            # A spare block for each running sequence keeps a newcomer from being preempted at once.
            needed = blocks_for(len(sequence.token_ids)) - sum(map(self.pool.is_held, cached)) + len(self.running)
            if needed > self.pool.free:
                return  # nobody overtakes it, or a long prompt could wait forever
            sequence.blocks = [self.pool.share(block) for block in cached]
            sequence.computed = len(cached) * BLOCK_SIZE
            self._reserve(sequence, len(sequence.token_ids))
            if sequence.admitted_at is None:
                sequence.admitted_at, sequence.reused = time.monotonic(), sequence.computed
            self.waiting.remove(sequence)
            self.running.append(sequence)

    def _reusable(self, sequence: Sequence) -> int:
        """How many blocks could come from the cache. The last token is always computed, for its logits."""
        return (len(sequence.token_ids) - 1) // BLOCK_SIZE if self.prefix_cache else 0

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        blocks: list[int] = []
        while len(blocks) < self._reusable(sequence) and (block := self.pool.find(block_key(sequence, len(blocks)))):
            blocks.append(block)
        return blocks

    def _is_being_computed(self, sequence: Sequence, index: int) -> bool:
        """Whether a running prompt is about to fill this block, so that waiting for it beats computing it twice."""
        return index < self._reusable(sequence) and any(
            other.computed < (index + 1) * BLOCK_SIZE <= other.prompt_length
            and block_key(other, index) == block_key(sequence, index)
            for other in self.running
        )

    def _drafts(self, sequence: Sequence) -> list[int]:
        """Guesses for a lone greedy stream. Its step is bound by reading the weights, so extra rows cost little."""
        if not (self.prompt_lookup and sequence.sampling.greedy and len(self.running) == 1):
            return []
        drafts = look_up(sequence)[: sequence.max_tokens - sequence.generated - 1]
        return drafts if self._reserve(sequence, len(sequence.token_ids) + len(drafts)) else []


def look_up(sequence: Sequence) -> list[int]:
    """What followed the latest tokens when they last occurred. The longer the match, the more is guessed."""
    sequence.spelling += "".join(map(chr, sequence.token_ids[len(sequence.spelling) :]))
    text = sequence.spelling
    for match in range(MAX_DRAFTS + 1, 1, -1):
        if (start := text.rfind(text[-match:], 0, -1)) >= 0:
            return sequence.token_ids[start + match : start + 2 * match - 1]
    return []
