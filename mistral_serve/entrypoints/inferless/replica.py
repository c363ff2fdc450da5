"""What a replica does: start the engine, and answer one request or a batch."""

import logging
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from mistral_serve.errors import InvalidRequest, MistralServeError, SetupError
from mistral_serve.protocols.flat_fields import FlatRequest, read_request
from mistral_serve.schemas import Reply

if TYPE_CHECKING:
    from mistral_serve.llm import LLM

Outcome = dict[str, Any] | MistralServeError

# Looked for at the start, because some are first imported after the download, or by the first picture or schema.
REQUIRED_MODULES = (
    "accelerate", "bitsandbytes", "cv2", "filelock", "httpx2", "huggingface_hub", "llguidance", "mistral_common",
    "pi_heif", "PIL", "psutil", "pydantic_settings", "pypdfium2", "referencing", "safehttpx", "torch", "torchvision",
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


def answer(llm: "LLM", request: Mapping[str, Any]) -> dict[str, Any]:
    """From the fields of RequestObjects to those of ResponseObjects. A failure is raised."""
    (outcome,) = _complete(llm, [request])
    if isinstance(outcome, MistralServeError):
        raise outcome
    return outcome


def answer_batch(llm: "LLM", requests: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Like `answer`, but a failure takes the place of its answer: raised, it would fail other people's requests."""
    return [
        {"generated_text": str(outcome), "finish_reason": "error", "prompt_tokens": 0, "completion_tokens": 0}
        if isinstance(outcome, MistralServeError)
        else outcome
        for outcome in _complete(llm, requests)
    ]


def _complete(llm: "LLM", requests: list[Mapping[str, Any]]) -> list[Outcome]:
    """The valid requests go into the engine together, and share its steps."""
    valid: dict[int, FlatRequest] = {}
    outcomes: dict[int, Outcome] = {}
    for index, fields in enumerate(requests):
        try:
            valid[index] = read_request(fields, llm.settings, reasons=llm.reasons)
        except InvalidRequest as error:
            outcomes[index] = error
    replies = llm.map(request.chat for request in valid.values())
    outcomes |= zip(valid, map(_outcome, valid.values(), replies), strict=True)
    return [outcomes[index] for index in range(len(requests))]


def _outcome(request: FlatRequest, reply: Reply | MistralServeError) -> Outcome:
    if isinstance(reply, MistralServeError):
        return request.rename_error(reply) if isinstance(reply, InvalidRequest) else reply
    try:
        return request.write_reply(reply)
    except InvalidRequest as error:
        return error
