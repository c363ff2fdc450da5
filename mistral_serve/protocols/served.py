"""What a server or an Inferless app tells of itself, so that a job through it is the job that would run beside it."""

import hashlib
import json
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field

if TYPE_CHECKING:
    from mistral_serve.llm import LLM


class Served(BaseModel):
    name: str
    fingerprint: list[Any] = Field(description="Changes with the model's revision or files, and its precision.")
    longest_side: int = Field(ge=0, description="The pixels to draw a page with, and 0 if the model reads text only.")
    at_once: int = Field(ge=1, description="How many requests keep it busy.")

    @classmethod
    def of(cls, llm: "LLM") -> "Served":
        at_once = min(llm.window, (llm.settings.max_in_flight + 1) // 2)  # one job leaves places for others
        return cls(name=llm.model_name, fingerprint=llm.fingerprint, longest_side=llm.longest_side, at_once=at_once)


def system_fingerprint(fingerprint: list[Any]) -> str:
    """OpenAI's name for the short form that comes with an answer."""
    return "fp_" + hashlib.sha256(json.dumps(fingerprint).encode()).hexdigest()[:16]
