"""What the next step computes, and what its results change. Plain Python, with no tensors."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from mistral_serve.engine import fairness
from mistral_serve.engine.blocks import BlockPool, block_key
from mistral_serve.engine.guessing import Guessing
from mistral_serve.engine.sequence import Sequence, Token
from mistral_serve.schemas.paging import BLOCK_SIZE, blocks_for

PICTURES_AHEAD = 3  # that hold pixels or embeddings at once, at up to 30 MB each

CanLaunch = Callable[[int, int], bool]  # whether so many rows, in so long a context, need not wait for the host


class Chunk(NamedTuple):
    """A sequence's part in one forward pass: `length` tokens from `start`, and then any guessed ones."""

    sequence: Sequence
    start: int
    length: int
    guesses: list[int]

    @property
    def token_ids(self) -> list[int]:
        return self.sequence.token_ids[self.start : self.start + self.length] + self.guesses

    @property
    def draws(self) -> int:
        """How many of its last positions a token is drawn from. In the middle of a prompt, there is none."""
        return 1 + len(self.guesses) if self.length == self.sequence.pending else 0

    @property
    def outputs(self) -> int:
        """How many of its last positions need logits."""
        return self.length if self.sequence.scoring else self.draws


class Plan(NamedTuple):
    chunks: list[Chunk]
    picturing: list[Sequence]  # those whose next picture may be worked on, in the order of their turns
    repeats: bool = False  # the next step is these single rows, one token on, and may be launched before they are read


@dataclass
class Scheduler:
    pool: BlockPool
    max_batch_size: int
    tokens_per_step: int
    prefix_cache: bool
    guessing: Guessing

    def __post_init__(self) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._picture_line: list[Sequence] = []  # running sequences that wait for the vision tower
        self._launched: list[Sequence] = []  # those of the last plan, if it repeats

    def plan(self, can_launch: CanLaunch = lambda rows, context: False) -> Plan:
        """One token for each answer under way, up to `tokens_per_step` tokens of prompts, and a few pictures."""
        self._grow_or_preempt()
        if self.waiting:
            self._admit()
        answers = [sequence for sequence in self.running if sequence.decoding]
        guesses = self.guessing.guesses(answers)
        # Single rows first, and the longest of them first, which lets rows of like length attend together.
        answers.sort(key=attrgetter("computed"), reverse=True)
        # A pass that is under way is this step. Whatever else is wanted waits for the next.
        launched = [sequence for sequence in self._launched if sequence.decoding]
        rows = launched or answers
        repeats = self._is_steady(rows, guesses, can_launch) and all(self._reserve(sequence, 1) for sequence in rows)
        self._launched = rows if repeats else []
        if launched or repeats:
            return Plan([Chunk(sequence, sequence.computed, 1, []) for sequence in rows], [], repeats)

        guesses = {s: ids for s, ids in guesses.items() if self._reserve(s, len(ids))}
        answers.sort(key=guesses.__contains__)
        chunks = [Chunk(sequence, sequence.computed, 1, guesses.get(sequence, [])) for sequence in answers]
        if len(answers) == len(self.running):
            self._picture_line.clear()
            return Plan(chunks, [])
        prompts = fairness.share_prompt_tokens(self.running, self.tokens_per_step)
        chunks += [Chunk(sequence, sequence.computed, length, []) for sequence, length in prompts.items()]
        return Plan(chunks, self._next_pictures())

    def update(self, chunk: Chunk, tokens: list[Token]) -> bool:
        """Record that a chunk has run, and the token of each of its draws. True if its sequence has ended."""
        sequence = chunk.sequence
        self._advance(sequence, chunk.length)
        if sequence.pending:
            return False
        ended = sequence.append(tokens[0])
        for guess, token in zip(chunk.guesses, tokens[1:], strict=False):  # a retry drops the guesses
            if ended or guess != sequence.token_ids[-1]:
                break
            self._advance(sequence, 1)  # a right guess is in the cache already
            ended = sequence.append(token)
        return ended

    def remove(self, sequence: Sequence) -> None:
        for line in (self.running, self.waiting, self._picture_line):
            if sequence in line:
                line.remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.encoded = [], 0, {}

    def _is_steady(self, rows: list[Sequence], guesses: dict[Sequence, list[int]], can_launch: CanLaunch) -> bool:
        """Whether the step after this one can be settled now, and would lose nothing by it. The longest comes first."""
        if not rows or len(rows) < len(self.running) or not can_launch(len(rows), len(rows[0].token_ids) + 1):
            return False
        return all(s.generated + 1 < s.max_tokens for s in rows) and not self.guessing.is_worth_waiting(rows, guesses)

    def _next_pictures(self) -> list[Sequence]:
        """A sequence has one picture at a time, and queues again for its next, so an album holds up nobody."""
        # Only once prefill is within a step of the picture, or its embeddings would sit idle behind a long text.
        wanting = [s for s in self.running if s.next_picture and not s.encoded and s.computable <= self.tokens_per_step]
        self._picture_line = [s for s in self._picture_line if s in wanting]
        self._picture_line += [s for s in wanting if s not in self._picture_line]
        held = sum(len(sequence.encoded) for sequence in self.running)
        return self._picture_line[: PICTURES_AHEAD - held]

    def _advance(self, sequence: Sequence, tokens: int) -> None:
        """Record that more tokens are in the cache."""
        before = sequence.computed
        sequence.computed += tokens
        for image in list(sequence.encoded):
            if image.positions[-1] < sequence.computed:
                del sequence.encoded[image]
        if self.prefix_cache and sequence.computed % BLOCK_SIZE < tokens:
            for index in range(before // BLOCK_SIZE, sequence.computed // BLOCK_SIZE):
                self.pool.publish(sequence.blocks[index], block_key(sequence, index))

    def _grow_or_preempt(self) -> None:
        """Find room for each sequence's newest token. If there is none, one of them gives way."""
        for sequence in [s for s in self.running if len(s.token_ids) > len(s.blocks) * BLOCK_SIZE]:
            while sequence.blocks and not self._reserve(sequence):
                self._preempt(fairness.first_to_give_way(self.running))

    def _preempt(self, sequence: Sequence) -> None:
        """It keeps its tokens, and is recomputed when its turn comes again."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _reserve(self, sequence: Sequence, more: int = 0) -> bool:
        missing = blocks_for(len(sequence.token_ids) + more) - len(sequence.blocks)
        if missing > self.pool.free:
            return False
        for _ in range(missing):
            sequence.blocks.append(self.pool.allocate())
        return True

    def _admit(self) -> None:
        tower_is_full = False  # stays true once a sequence is passed over, so that no later picture overtakes it
        for sequence in fairness.in_turn(self.waiting, self.running):
            if any(other.shared is sequence.shared and self._is_leading(other) for other in self.running):
                continue  # before looking in the cache, which would take the prompt's length for each choice and step
            cached = self._cached_blocks(sequence)
            if sequence.images_within(len(cached) * BLOCK_SIZE, sequence.prompt_length):
                tower_is_full = tower_is_full or not self._may_wait_for_tower(sequence)
                if tower_is_full:
                    continue
            if self._is_being_computed(sequence, len(cached)):
                continue
            if not self._make_room(sequence):
                return  # nobody overtakes it, or a long prompt could wait forever
            sequence.blocks, sequence.found = [self.pool.share(block) for block in sequence.found], []
            sequence.computed = len(sequence.blocks) * BLOCK_SIZE
            self._reserve(sequence)
            if sequence.admitted_at is None:
                sequence.admitted_at, sequence.reused = time.monotonic(), sequence.computed
            self.waiting.remove(sequence)
            self.running.append(sequence)

    def _is_leading(self, sequence: Sequence) -> bool:
        """Whether it has yet to compute what the other choices of its request will get for nothing."""
        shareable = min(self._reusable(sequence), sequence.prompt_length // BLOCK_SIZE)
        return sequence.scoring or sequence.computed < shareable * BLOCK_SIZE

    def _may_wait_for_tower(self, sequence: Sequence) -> bool:
        """Those who wait for the vision tower hold at most half of the batch and of the cache, so text gets past."""
        others = [other for other in self.running if other.next_picture]
        blocks = sum(blocks_for(len(s.token_ids)) for s in [*others, sequence])
        return not others or (len(others) < self.max_batch_size // 2 and blocks <= self.pool.size // 2)

    def _make_room(self, sequence: Sequence) -> bool:
        """Its prefix is sought from the start only once it seems to fit, and not at every step while it waits."""
        while not (self._fits(sequence, sequence.found) and self._fits(sequence, self._confirmed(sequence))):
            displaced = fairness.displaced_by(sequence, self.running)
            if displaced is None:
                return False
            self._preempt(displaced)
        return True

    def _fits(self, sequence: Sequence, cached: list[int]) -> bool:
        needed = blocks_for(len(sequence.token_ids)) - sum(map(self.pool.is_held, cached))
        spare = len(self.running)  # a block for each to grow into, or the newcomer would be preempted at once
        return len(self.running) < self.max_batch_size and needed + spare <= self.pool.free

    def _reusable(self, sequence: Sequence) -> int:
        """How many blocks could come from the cache. The last token is always computed, for its logits."""
        if not self.prefix_cache or sequence.scoring:  # the cache holds no logits
            return 0
        return (len(sequence.token_ids) - 1) // BLOCK_SIZE

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        """Only the end of what was found before is looked up again, since a prefix grows and shrinks there."""
        blocks = sequence.found
        while blocks and self.pool.find(block_key(sequence, len(blocks) - 1)) != blocks[-1]:
            blocks.pop()
        for index in range(len(blocks), self._reusable(sequence)):
            block = self.pool.find(block_key(sequence, index))
            if block is None:
                break
            blocks.append(block)
        return blocks

    def _confirmed(self, sequence: Sequence) -> list[int]:
        """Before they are used. Where two sequences computed a prefix at once, its head can go before its tail."""
        sequence.found = []
        return self._cached_blocks(sequence)

    def _is_being_computed(self, sequence: Sequence, index: int) -> bool:
        """Whether a running prompt is about to fill this block, so that waiting for it beats computing it twice."""
        return index < self._reusable(sequence) and any(
            other.computed < (index + 1) * BLOCK_SIZE <= other.prompt_length
            and block_key(other, index) == block_key(sequence, index)
            for other in self.running
        )
