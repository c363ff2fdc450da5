"""Quantize once and save a folder that --model DIR loads.

Needs no GPU, and uses one if present. With --dtype auto the folder is in bfloat16.
"""

import argparse
import shlex
import sys
from pathlib import Path

from mistral_serve.entrypoints.cli.options import add_settings, read_settings
from mistral_serve.entrypoints.cli.terminal import quiet_libraries
from mistral_serve.errors import InvalidRequest, errors_renamed
from mistral_serve.schemas.tokens import Prompt
from mistral_serve.settings import WEIGHTS, Settings

# Fields of a batch job, each with its flag's action.
READING = dict.fromkeys(("prompt", "system", "sheet", "encoding"), "store")
READING |= dict.fromkeys(("recursive", "per_page"), "store_true")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--calibrate",
        nargs="?",
        const=True,
        type=Path,
        metavar="FILE",
        help="take much longer, and lose less: fit the weights to built-in text, and to any INPUT that `batch` reads",
    )
    group = parser.add_argument_group("how to read FILE", "As in `batch`.")
    for name, action in READING.items():
        group.add_argument(_flag(name), action=action)
    add_settings(parser, WEIGHTS)


def run(args: argparse.Namespace) -> None:
    settings = read_settings(args)
    quiet_libraries()
    from mistral_serve.checkpoint.prepared.write import prepare

    folder = prepare(settings, args.folder, _samples(args, settings))
    size = sum(path.stat().st_size for path in folder.iterdir())
    flags = f"--model {shlex.quote(str(folder))}" + (" --quantization none" if settings.quantization == "none" else "")
    print(f"Ready, {size / 1e9:.2f} GB. Use it with {flags}", file=sys.stderr)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _samples(args: argparse.Namespace, settings: Settings) -> list[Prompt]:
    reading = {name: getattr(args, name) for name in READING if getattr(args, name)}
    if reading and not isinstance(args.calibrate, Path):
        raise InvalidRequest(_flag(min(reading)), "it goes with --calibrate FILE")
    if not args.calibrate:
        return []
    from mistral_serve.batch.arguments import Job
    from mistral_serve.batch.samples import sample_prompts

    job = Job(args.calibrate, Path("unwritten.jsonl"), **reading) if isinstance(args.calibrate, Path) else None
    with errors_renamed(lambda error: error.at("--calibrate") if error.field == "INPUT" else error):
        return sample_prompts(job, settings)
