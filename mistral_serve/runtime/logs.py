"""The log's two forms: text with `key=value` pairs, and JSON lines.

A record may bring its values as `extra={"fields": {...}}`. A JSON line then has a key for each.
"""

import json
import logging
import os
import re
from collections.abc import Mapping
from datetime import datetime, timezone

from mistral_serve.settings import Settings

PLAIN = re.compile(r"[\w.:,/\[\]-]+", re.ASCII)


def key_values(fields: Mapping[str, object]) -> str:
    """Any value but a plain word is quoted, so that none can pass for another pair or another line."""
    texts = {name: str(value) for name, value in fields.items()}
    return " ".join(f"{name}={text if PLAIN.fullmatch(text) else json.dumps(text)}" for name, text in texts.items())


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": timestamp(record.created), "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}), default=str)


def configure_log(settings: Settings) -> None:
    """Send our records and the libraries' to stderr, in one form. Call this before the libraries are imported."""
    handler = logging.StreamHandler()
    if settings.log_format == "json":
        handler.setFormatter(JsonLines())
        os.environ["TQDM_DISABLE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    level = getattr(logging, settings.log_level.upper())
    # Below warnings, an HTTP client would log each image's URL, which may be signed.
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), format="%(message)s")
    ours = logging.getLogger("mistral_serve")
    ours.handlers.clear()
    ours.setLevel(level)
