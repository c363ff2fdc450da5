"""Flags and checks that several commands share."""

import argparse
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from mistral_serve.errors import InvalidRequest, SetupError
from mistral_serve.schemas.json_text import parse_json
from mistral_serve.settings import Settings

if TYPE_CHECKING:
    from mistral_serve.endpoint import Address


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


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    """How a job's INPUT becomes its rows' prompts."""
    parser.add_argument("--prompt", metavar="TEXT", help="one prompt for all rows; {name} is filled from that column")
    parser.add_argument("--per-page", action="store_true", help="a row for each page of a PDF or TIFF")
    parser.add_argument("--recursive", action="store_true", help="in a folder, read its subfolders too")
    parser.add_argument("--sheet", metavar="NAME", help="of a workbook (default: the one with the columns to read)")
    parser.add_argument("--encoding", metavar="NAME", help="of a text file, such as cp1252 (default: UTF-8 or UTF-16)")


def add_system_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")


def add_request_options(parser: argparse.ArgumentParser) -> None:
    add_system_option(parser)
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


def add_endpoint_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a model that runs elsewhere", "Its key is the variable MISTRAL_SERVE_API_KEY.")
    group.add_argument("--endpoint", metavar="URL", help="a server's /v1 or an Inferless /infer, in place of --model")
    group.add_argument(
        "--wait", type=float, default=900, metavar="SECONDS", help="for one that is starting or busy (default: 900)"
    )
    group.add_argument("--allow-http", action="store_true", help="send the key to another machine unencrypted")


def read_endpoint(args: argparse.Namespace, settings: Settings) -> "Address | None":
    """Variables such as MISTRAL_SERVE_MODEL are about this machine's engine, so only flags count here."""
    if args.endpoint is None:
        return None
    from mistral_serve.checkpoint.hub import HubModel
    from mistral_serve.endpoint import Address

    for name in ("revision", "base_revision", "quantization", "dtype"):
        if name in args:
            raise InvalidRequest(f"--{name.replace('_', '-')}", "the endpoint has its own; set it there")
    if not args.wait >= 0:
        raise InvalidRequest("--wait", "it must be 0 or more")
    model = HubModel.of(settings).name if "model" in args else None
    return Address.parse(args.endpoint, settings, model, args.wait, args.allow_http)


def missing_library(error: ModuleNotFoundError) -> SetupError:
    """The install from client/ has neither the engine nor Parquet."""
    if error.name == "pyarrow":
        return SetupError("Parquet needs a library that is not installed; add it with: pip install pyarrow")
    way_out = "Give ask, chat or batch an --endpoint, or install all in a clone with: pip install ."
    return SetupError(f"this needs {error.name}, which is not installed. {way_out}")


def require_extra(extra: str) -> None:
    """Each extra has the name of the module that it brings."""
    if find_spec(extra) is None:
        raise SetupError(f"this needs the `{extra}` extra; in a clone, install it with: pip install '.[{extra}]'")
