"""A digest of all that decides a row's answer. A saved answer is used again only where it matches."""

import hashlib
import json
from typing import Any

from mistral_serve.checkpoint.hub import PINNED_REVISIONS
from mistral_serve.checkpoint.locate import Checkpoint, find_checkpoint, folder_fingerprint
from mistral_serve.schemas import ChatRequest, Message
from mistral_serve.settings import Settings


def job_key(settings: Settings, request: ChatRequest) -> str:
    """Of the model and of a request's options. Those at their defaults are left out, so a new option voids nothing."""
    options = request.model_dump(exclude={"messages", "max_tokens"}, exclude_defaults=True)
    return _digest([_model(settings), settings.quantization, settings.dtype, options])


def row_key(job: str, messages: list[Message]) -> str:
    """The messages hold the bytes of local images, so a picture that was replaced is noticed."""
    return _digest([job, [message.model_dump(exclude_defaults=True) for message in messages]])


def _model(settings: Settings) -> Any:
    if not settings.revision and settings.model in PINNED_REVISIONS:
        # Without asking the hub: where there is no GPU, the default model is refused before any download.
        return [settings.model, PINNED_REVISIONS[settings.model]]
    checkpoint = find_checkpoint(settings, weights=False)
    return [_version(checkpoint), _version(checkpoint.base)] if checkpoint.base else _version(checkpoint)


def _version(checkpoint: Checkpoint) -> Any:
    if checkpoint.revision:
        return [checkpoint.name, checkpoint.revision]
    return folder_fingerprint(checkpoint.adapter or checkpoint.folder)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
