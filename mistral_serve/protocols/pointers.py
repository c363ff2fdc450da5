"""Confidence on a wire, where each score is under a JSON Pointer (RFC 6901) and not under a tuple."""

import json
from collections.abc import Mapping
from typing import Any

from mistral_serve.errors import FieldPath
from mistral_serve.schemas import Confidence


def by_pointer(confidence: Confidence) -> dict[str, float]:
    def pointer(path: FieldPath) -> str:
        return "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in path)

    return {pointer(path): score for path, score in confidence.items()}


def by_path(scores: Mapping[str, float], answer: str) -> Confidence:
    """Only the answer tells whether /0 is a list's first item or the key "0"."""

    def path(pointer: str, value: Any) -> FieldPath:
        steps: list[str | int] = []
        for step in pointer.split("/")[1:]:
            if isinstance(value, list):
                steps.append(int(step))
                value = value[int(step)]
            else:
                steps.append(step.replace("~1", "/").replace("~0", "~"))
                value = value[steps[-1]]
        return tuple(steps)

    whole = json.loads(answer)
    return {path(pointer, whole): score for pointer, score in scores.items()}
