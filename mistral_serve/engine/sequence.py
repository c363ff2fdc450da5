"""A request as the engine sees it."""

import hashlib
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from mistral_serve.engine.constraints import Constraint
from mistral_serve.engine.history import History
from mistral_serve.schemas import ChatRequest, TextRequest
from mistral_serve.schemas.tokens import Prompt, PromptImage


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    bias: tuple[np.ndarray, np.ndarray] | None = None  # token ids, and what is added to their logits
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: str = ""
    top_logprobs: int | None = None  # None reports no log-probabilities, and 0 only the chosen token's
    echo: bool = False  # report the prompt's tokens too
    reports_allowed: bool = False

    @classmethod
    def of(cls, request: ChatRequest, banned_ids: Iterable[int] = ()) -> "Sampling":
        seed = secrets.randbits(64) if request.seed is None else request.seed
        bias = request.logit_bias | dict.fromkeys(banned_ids, -np.inf)
        return cls(
            # The bounds keep float32 finite. Past them, nothing about the outcome changes.
            temperature=min(request.temperature, 1e9),
            top_p=request.top_p,
            top_k=max(request.top_k, 0),
            min_p=request.min_p,
            bias=(np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)) if bias else None,
            repetition_penalty=min(max(request.repetition_penalty, 1e-9), 1e9),
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            seed=f"{seed:x}",
            top_logprobs=request.top_logprobs if request.logprobs or request.top_logprobs else None,
            echo=isinstance(request, TextRequest) and request.echo,
            reports_allowed=request.confidence,
        )

    def for_choice(self, choice: int) -> "Sampling":
        """With random numbers of its own. The choices share the bias, which can be as long as the vocabulary."""
        return replace(self, seed=f"{self.seed}/{choice}")

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5 or self.top_p < 1e-5 or self.top_k == 1

    @property
    def penalized(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    def generator(self, index: int) -> np.random.Generator:
        """The randomness behind one of a reply's tokens. It is made anew, so no neighbour or retry can shift it."""
        return np.random.default_rng(int.from_bytes(hashlib.sha256(f"{self.seed}/{index}".encode()).digest(), "big"))


@dataclass
class Token:
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    # Log-probabilities among the tokens that the grammar allowed: this token's, and the likeliest.
    allowed: "Token | None" = None
    finish_reason: Literal["stop", "length"] | None = None


@dataclass(eq=False)
class PromptWork:
    """What is worked out from a prompt alone, once for all the choices of a request."""

    block_keys: list[bytes] = field(default_factory=list)  # of the blocks that the prompt fills
    scores: list[Token] = field(default_factory=list)  # from the prompt's second token on


@dataclass(eq=False)
class Sequence:
    prompt: Prompt
    sampling: Sampling
    max_tokens: int
    stop_ids: frozenset[int] = frozenset()
    constraint: Constraint | None = None
    caller: object = field(default_factory=object)  # sequences with the same one count as one when seats are shared
    team: object = None  # and so do callers with the same one
    shared: PromptWork = field(default_factory=PromptWork)
    on_token: Callable[[Token], bool] = lambda token: False  # true ends the sequence
    wake_reader: Callable[[], None] = lambda: None  # called after a step's tokens, unless they were the last
    on_finish: Callable[[Exception | None], None] = lambda error: None  # called exactly once
    cancelled: bool = False  # the one field that other threads write

    def __post_init__(self) -> None:
        self.token_ids = list(self.prompt.token_ids)
        self.prompt_length = len(self.token_ids)
        self.computed = 0  # tokens whose keys and values are in the cache
        self.reused = 0  # prompt tokens that the prefix cache gave
        self.blocks: list[int] = []
        self.block_keys: list[bytes] = []  # of the blocks after those in `shared`
        self.found: list[int] = []  # while it waits, the blocks that the prefix cache had for it when last asked
        self.undelivered: list[Token] = []
        self.finished = False
        self.encoded: dict[PromptImage, Any] = {}  # the embeddings of a picture, until prefill has passed it
        self.history: History | None = None
        self.spelling = ""  # one character for each token, so that prompt lookup can use str.rfind
        self.arrived_at = time.monotonic()
        self.admitted_at: float | None = None

    @property
    def pending(self) -> int:
        return len(self.token_ids) - self.computed

    @property
    def generated(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def decoding(self) -> bool:
        return self.prompt_length <= self.computed == len(self.token_ids) - 1

    @property
    def scoring(self) -> bool:
        """Whether every position that is computed now needs logits."""
        wanted = self.sampling.echo and self.sampling.top_logprobs is not None
        return wanted and len(self.shared.scores) < self.prompt_length - 1

    @property
    def next_picture(self) -> PromptImage | None:
        """The first picture that prefill has not passed and that has no embeddings yet."""
        ahead = self.images_within(self.computed, self.prompt_length)
        return next((image for image in ahead if image not in self.encoded), None)

    @property
    def computable(self) -> int:
        """How many of the pending tokens can be computed now."""
        picture = self.next_picture
        return max(picture.positions[0] - self.computed, 0) if picture else self.pending

    def append(self, token: Token) -> bool:
        """Add a token to the reply. True if the reply ends with it."""
        self.token_ids.append(token.id)
        if token.id in self.stop_ids:
            token.finish_reason = "stop"
        elif self.generated == self.max_tokens:
            token.finish_reason = "length"
        elif self.constraint:
            self.constraint.advance(token.id)
        self.undelivered.append(token)
        return token.finish_reason is not None

    def deliver(self) -> bool:
        """Pass on the new tokens. True if the reply ends with one of them, and any after that one are dropped."""
        tokens, self.undelivered = self.undelivered, []
        for count, token in enumerate(tokens, start=1):
            if self.on_token(token) or token.finish_reason:
                del self.token_ids[len(self.token_ids) - len(tokens) + count :]
                return True
        return False

    def finish(self, error: Exception | None = None) -> None:
        self.finished = True
        self.on_finish(error)
        # The handle refers to the sequence. With no way back, both go as soon as the caller lets go.
        del self.on_token, self.wake_reader, self.on_finish

    def images_within(self, start: int, end: int) -> list[PromptImage]:
        return [image for image in self.prompt.images if image.positions[0] < end and image.positions[-1] >= start]
