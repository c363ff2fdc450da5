"""The flags that `inferless remote-run` hands to app.py's entry point."""

from collections.abc import Mapping
from typing import Any

from mistral_serve.errors import InvalidRequest
from mistral_serve.protocols.flat_fields import FlatFields
from mistral_serve.schemas import validate

SETTINGS = ("model", "revision", "hf_token")
CLI_OPTIONS = ("runtime", "timeout", "gpu", "exclude")  # the CLI's own, which it passes on in some spellings


def read_flags(flags: Mapping[str, str | None]) -> tuple[dict[str, str], dict[str, Any]]:
    """Sort flags into settings and typed request fields. A mistake is found here, before a GPU is paid for."""
    fields: dict[str, str] = {}
    for flag, value in flags.items():
        flag, equals, attached = flag.partition("=")  # the CLI does not split --seed=1
        if equals:
            value = attached
        name = flag.replace("-", "_")
        if name in CLI_OPTIONS:
            continue
        if name not in (*SETTINGS, *FlatFields.model_fields):
            known = ", ".join(f"--{name}" for name in (*FlatFields.model_fields, *SETTINGS))
            raise InvalidRequest(f"--{flag}", f"no such flag; there are {known}")
        if value is None:
            if name not in ("confidence", "do_sample", "think"):
                raise InvalidRequest(f"--{flag}", "needs a value")
            value = "true"
        fields[name] = value
    settings = {name: fields.pop(name) for name in SETTINGS if name in fields}
    return settings, validate(FlatFields, fields).model_dump(exclude_unset=True)
