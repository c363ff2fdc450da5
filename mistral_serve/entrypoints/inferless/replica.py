"""What a replica does: start the engine, and answer one request or a batch."""

import logging
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from mistral_serve.entrypoints.formats.flat_fields import DEFAULTS, FlatRequest, read_request, write_reply
from mistral_serve.errors import InvalidRequest, MistralServeError, SetupError
from mistral_serve.schemas import Reply

if TYPE_CHECKING:
    from mistral_serve.llm import LLM

# Looked for at the start, because some are first imported after the download, or by the first picture or schema.
REQUIRED_MODULES = (
    "accelerate", "bitsandbytes", "cv2", "filelock", "httpx2", "huggingface_hub", "llguidance", "mistral_common",
    "PIL", "psutil", "pydantic_settings", "pypdfium2", "referencing", "safehttpx", "torch", "torchvision",
    "transformers",
)  # fmt: skip


def start_llm(settings: Mapping[str, Any]) -> "LLM":
    """Load the model, with `settings` on top of the MISTRAL_SERVE_* variables."""
    if missing := [name for name in REQUIRED_MODULES if find_spec(name) is None]:
        raise SetupError(
            f"This container lacks {', '.join(missing)}, as Inferless's default runtime does. "
            "Deploy with --runtime inferless-runtime-config.yaml, or choose that file as the runtime in the dashboard."
        )
    from mistral_serve import LLM, Settings

    # The platform's log is all that a user sees of a start that takes minutes.
    logging.basicConfig()
    logging.getLogger("mistral_serve").setLevel(logging.INFO)
    return LLM(Settings.parse(settings))


def given_fields(request: BaseModel | Mapping[str, Any]) -> dict[str, Any]:
    """A request's fields, less the tutorial's `max_tokens` where only the class put it there."""
    fields = dict(request)
    left_out = isinstance(request, BaseModel) and "max_tokens" not in request.model_fields_set
    if left_out and fields.get("max_tokens") == DEFAULTS.max_tokens:
        del fields["max_tokens"]
    return fields


def answer(llm: "LLM", request: Mapping[str, Any]) -> dict[str, Any]:
    """From the fields of RequestObjects to those of ResponseObjects. A failure is raised."""
    (outcome,) = _complete(llm, [request])
    if isinstance(outcome, MistralServeError):
        raise outcome
    return write_reply(outcome)


def answer_batch(llm: "LLM", requests: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Like `answer`, but a failure takes the place of its answer: raised, it would fail other people's requests."""
    return [
        write_reply(outcome)
        if isinstance(outcome, Reply)
        else {"generated_text": str(outcome), "finish_reason": "error", "prompt_tokens": 0, "completion_tokens": 0}
        for outcome in _complete(llm, requests)
    ]


def _complete(llm: "LLM", requests: list[Mapping[str, Any]]) -> list[Reply | MistralServeError]:
    """The valid requests go into the engine together, and share its steps."""
    valid: dict[int, FlatRequest] = {}
    outcomes: dict[int, Reply | MistralServeError] = {}
    for index, fields in enumerate(requests):
        try:
            valid[index] = read_request(fields, llm.settings, reasons=llm.reasons)
        except InvalidRequest as error:
            outcomes[index] = error
    answers = llm.map(request.chat for request in valid.values())
    for (index, request), outcome in zip(valid.items(), answers, strict=True):
        outcomes[index] = request.rename_error(outcome) if isinstance(outcome, InvalidRequest) else outcome
    return [outcomes[index] for index in range(len(requests))]
