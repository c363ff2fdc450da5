"""`mistral-serve prepare`: quantize once, and save a folder that `--model DIR` loads."""

import argparse
import shlex
import sys
from pathlib import Path
from typing import Any

from mistral_serve.entrypoints.cli.options import add_settings, read_settings
from mistral_serve.entrypoints.cli.terminal import quiet_libraries
from mistral_serve.settings import WEIGHTS


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "prepare",
        help="quantize once and save a folder that --model DIR loads",
        description="Quantize the model once and save it, for faster starts. Needs no GPU, and uses one if present. "
        "With --dtype auto the folder is in bfloat16.",
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    add_settings(parser, WEIGHTS)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    settings = read_settings(args)
    quiet_libraries()
    from mistral_serve.checkpoint.prepared.write import prepare

    folder = prepare(settings, args.folder)
    size = sum(path.stat().st_size for path in folder.iterdir())
    flags = f"--model {shlex.quote(str(folder))}" + (" --quantization none" if settings.quantization == "none" else "")
    print(f"Ready, {size / 1e9:.2f} GB. Use it with {flags}", file=sys.stderr)
