"""Quantize once and save a folder that --model DIR loads.

Needs no GPU, and uses one if present. With --dtype auto the folder is in bfloat16.
"""

import argparse
import shlex
import sys
from pathlib import Path

from mistral_serve.entrypoints.cli.options import add_reading_options, add_settings, add_system_option, read_settings
from mistral_serve.entrypoints.cli.terminal import quiet_libraries
from mistral_serve.errors import InvalidRequest, errors_renamed
from mistral_serve.schemas.tokens import Prompt
from mistral_serve.settings import WEIGHTS, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--calibrate",
        nargs="?",
        const=True,
        type=Path,
        metavar="FILE",
        help="take much longer, and lose less: fit the weights to built-in text, and to any INPUT that `batch` reads. "
        "The flags up to --system say how to read it",
    )
    add_reading_options(parser)
    add_system_option(parser)
    add_settings(parser, WEIGHTS)


def run(args: argparse.Namespace) -> None:
    settings = read_settings(args)
    quiet_libraries()
    from mistral_serve.checkpoint.prepared.write import prepare

    folder = prepare(settings, args.folder, _samples(args, settings))
    size = sum(path.stat().st_size for path in folder.iterdir())
    flags = f"--model {shlex.quote(str(folder))}" + (" --quantization none" if settings.quantization == "none" else "")
    print(f"Ready, {size / 1e9:.2f} GB. Use it with {flags}", file=sys.stderr)


def _samples(args: argparse.Namespace, settings: Settings) -> list[Prompt]:
    from mistral_serve.batch.arguments import Job

    reading = {name: value for name, value in vars(args).items() if value and name in Job.__annotations__}
    if reading and not isinstance(args.calibrate, Path):
        raise InvalidRequest(f"--{min(reading).replace('_', '-')}", "it goes with --calibrate FILE")
    if not args.calibrate:
        return []
    from mistral_serve.batch.samples import sample_prompts

    job = Job(args.calibrate, Path("unwritten.jsonl"), **reading) if isinstance(args.calibrate, Path) else None
    with errors_renamed(lambda error: error.at("--calibrate") if error.field == "INPUT" else error):
        return sample_prompts(job, settings)
