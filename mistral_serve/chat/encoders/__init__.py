"""Turns to token ids, as a checkpoint was trained to read them: by tekken.json, or else by its chat template."""

from functools import lru_cache
from pathlib import Path

from mistral_serve.chat.encoders.base import Encoder
from mistral_serve.chat.encoders.files import follows_tekken


def load_encoder(folder: Path) -> Encoder:
    """Loading takes seconds, so the check and the codec share one encoder for as long as the files are unchanged."""
    stamps = sorted((path.name, path.stat().st_mtime_ns) for path in folder.iterdir() if path.is_file())
    return _load_encoder(folder, tuple(stamps))


@lru_cache(maxsize=1)
def _load_encoder(folder: Path, stamps: object) -> Encoder:
    # Each brings in a library that takes a second or more to import, and a checkpoint needs only one.
    if follows_tekken(folder):
        from mistral_serve.chat.encoders.tekken import TekkenEncoder

        return TekkenEncoder(folder)
    from mistral_serve.chat.encoders.template import TemplateEncoder

    return TemplateEncoder(folder)
