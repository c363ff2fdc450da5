"""Real `LLM`s with settings of their own, around an engine that is loaded already, since loading takes seconds."""

import contextlib
from unittest import mock

from mistral_serve import LLM, Settings
from mistral_serve.chat import Codec
from mistral_serve.checkpoint.locate import find_checkpoint
from mistral_serve.settings import SERVER

# The settings that the engine never reads. Any other must be the shared engine's own, or it would be dropped unseen.
OUTSIDE_THE_ENGINE = {
    *SERVER, "allow_private_image_hosts", "image_fetch_seconds", "max_chars_per_token", "max_compiles",
    "max_image_bytes", "max_image_pixels", "max_images", "max_in_flight", "max_json_depth", "max_parts",
    "max_redirects", "max_total_image_bytes", "max_pages", "document_seconds",
}  # fmt: skip


class _Borrowed:
    def __init__(self, engine):
        self._engine = engine

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def close(self):
        """Its owner does that."""


@contextlib.contextmanager
def lending(llm):
    """In this block, `LLM(settings)` borrows the engine of `llm`."""

    def load(settings, read_chat_format):
        asked, loaded = (each.model_dump(exclude=OUTSIDE_THE_ENGINE) for each in (settings, llm.settings))
        assert asked == loaded, "these settings need another engine"
        codec = Codec(find_checkpoint(settings, weights=False).folder, settings)
        return llm.model_name, llm.fingerprint, codec, _Borrowed(llm._engine)

    with mock.patch("mistral_serve.llm.load", load):
        yield


def variant(llm, **changes):
    """As `llm`, but with these settings. Its server, if it gets one, stops without waiting for running requests."""
    with lending(llm):
        return LLM(Settings(**llm.settings.model_dump() | {"drain_seconds": 0} | changes))


def engine_flags(llm):
    """The flags with which a command asks for the engine of `llm`."""
    chosen = llm.settings.model_dump(exclude=OUTSIDE_THE_ENGINE, exclude_unset=True)
    return [f"--{name.replace('_', '-')}={value}" for name, value in chosen.items()]
