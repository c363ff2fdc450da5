"""What a replica does: start the engine, and answer one request or a batch."""

import logging
import os
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from mistral_serve.errors import MistralServeError, SetupError
from mistral_serve.protocols.flat_fields import FlatRequest

if TYPE_CHECKING:
    from mistral_serve.llm import LLM

# Looked for at the start, because some are first imported after the download, or by the first picture or schema.
REQUIRED_MODULES = (
    "accelerate", "bitsandbytes", "cv2", "filelock", "httpx2", "huggingface_hub", "llguidance", "mistral_common",
    "pi_heif", "PIL", "psutil", "pydantic_settings", "pypdfium2", "referencing", "safehttpx", "torch", "torchvision",
    "transformers", "cssselect2", "docx", "openpyxl", "tinyhtml5", "babel",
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


def answer(llm: "LLM", fields: Mapping[str, Any]) -> dict[str, Any]:
    """From the fields of RequestObjects to those of ResponseObjects. A failure is raised."""
    call = _read(fields, llm)
    return call.answer_from(llm.map(call.requests))


def answer_batch(llm: "LLM", batch: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Like `answer`, but a failure takes the place of its answer: raised, it would fail other people's requests."""
    calls = [_or_failure(_read, fields, llm) for fields in batch]
    outcomes = iter(llm.map(call.chat for call in calls if isinstance(call, FlatRequest)))  # together, to share steps
    return [call if isinstance(call, dict) else _or_failure(call.answer_from, [next(outcomes)]) for call in calls]


def _read(fields: Mapping[str, Any], llm: "LLM") -> FlatRequest:
    call = FlatRequest.read(fields, llm)
    # The platform hands over one request or one batch at a time, and more would only wait there until their timeout.
    call.served.at_once = max(4, 2 * int(os.environ.get("BATCH_SIZE", 1)))  # which `inferless.config` sets
    return call


def _or_failure(step: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return step(*arguments)
    except MistralServeError as error:
        failure = {"generated_text": str(error), "finish_reason": "error", "prompt_tokens": 0, "completion_tokens": 0}
        return failure | {"confidence": "", "reasoning": "", "model": ""}
