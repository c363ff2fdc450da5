"""Flags and checks that several commands share."""

import argparse
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from mistral_serve.errors import InvalidRequest, SetupError
from mistral_serve.schemas.json_text import parse_json
from mistral_serve.settings import Settings


def add_settings(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    group = parser.add_argument_group("settings", "Each is also a variable, such as MISTRAL_SERVE_MODEL.")
    for name in names:
        field = Settings.model_fields[name]
        default = "" if field.default is None else f" Default: {field.default}."
        options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": f"{field.description}{default}"}
        if field.annotation is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif get_origin(field.annotation) is Literal:
            options["choices"] = get_args(field.annotation)
        else:
            options["metavar"] = name.rpartition("_")[2].upper()
        group.add_argument(f"--{name.replace('_', '-')}", **options)


def read_settings(args: argparse.Namespace) -> Settings:
    """The settings from the flags that were given, then the environment, then the defaults."""
    return Settings.parse({name: value for name, value in vars(args).items() if name in Settings.model_fields})


def add_request_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the longest answer (default: what fits)")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default: 0.15)")
    parser.add_argument("--json-schema", type=Path, metavar="FILE", help="a JSON Schema that the answer must fit")


def read_request_options(args: argparse.Namespace, settings: Settings) -> dict[str, Any]:
    """The fields of `ChatRequest` that `add_request_options` covers. The caller places `args.system`."""
    schema = None
    if args.json_schema:
        try:
            text = args.json_schema.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InvalidRequest("--json-schema", f"cannot read {args.json_schema}: {error}") from None
        schema = parse_json(text, "--json-schema", settings.max_json_depth)
    return {"max_tokens": args.max_tokens, "temperature": args.temperature, "json_schema": schema}


def require_extra(extra: str) -> None:
    """Each extra has the name of the module that it brings."""
    if find_spec(extra) is None:
        raise SetupError(f"this needs the `{extra}` extra; in a clone, install it with: pip install '.[{extra}]'")
