"""Limits on what a small body can multiply into, in any format: options times rows, and answers times scores."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from mistral_serve.errors import InvalidRequest
from mistral_serve.schemas import ChatRequest, Delta
from mistral_serve.settings import Settings

MAX_SCORES = 1_000_000  # of all of a request's answers together, which are held until the response is written


def check_shared_options(requests: Sequence[ChatRequest], settings: Settings) -> None:
    """What many prompts or rows share is worked on for each, so it counts as if it had been sent with each."""
    if len(requests) < 2:
        return
    schemas = {id(request.json_schema): request.json_schema for request in requests}
    lengths = {key: len(json.dumps(schema, ensure_ascii=False)) if schema else 0 for key, schema in schemas.items()}
    for option, total, setting in (
        ("logit_bias", sum(len(request.logit_bias) for request in requests), "max_body_values"),
        ("json_schema", sum(lengths[id(request.json_schema)] for request in requests), "max_body_bytes"),
    ):
        if total > (limit := getattr(settings, setting)):
            cause = f"its length, times the prompts or rows that it applies to, may be {limit:,} ({setting})"
            raise InvalidRequest(option, f"{cause}; split the request")


@dataclass
class Scores:
    """A count of log-probabilities. It is checked as they come, since most answers end long before `max_tokens`."""

    generated: int = 0
    echoed: int = 0  # which their format has limited already

    @property
    def total(self) -> int:
        return self.generated + self.echoed

    def add(self, delta: Delta) -> None:
        each = 1 + len(delta.logprob.top) if delta.logprob else 0
        self.generated += each
        self.echoed += len(delta.echo) * max(each, 1)
        if self.generated > MAX_SCORES:
            cause = f"a request's answers may hold {MAX_SCORES:,} together; ask for fewer alternatives or answers"
            raise InvalidRequest("logprobs", cause)
