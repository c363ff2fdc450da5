"""Quantize once and save a folder that --model DIR loads.

Needs no GPU, and uses one if present. With --dtype auto the folder is in bfloat16.
"""

import argparse
import shlex
import sys
from pathlib import Path

from mistral_serve.entrypoints.cli.options import add_settings, read_settings
from mistral_serve.entrypoints.cli.terminal import quiet_libraries
from mistral_serve.settings import WEIGHTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    add_settings(parser, WEIGHTS)


def run(args: argparse.Namespace) -> None:
    settings = read_settings(args)
    quiet_libraries()
    from mistral_serve.checkpoint.prepared.write import prepare

    folder = prepare(settings, args.folder)
    size = sum(path.stat().st_size for path in folder.iterdir())
    flags = f"--model {shlex.quote(str(folder))}" + (" --quantization none" if settings.quantization == "none" else "")
    print(f"Ready, {size / 1e9:.2f} GB. Use it with {flags}", file=sys.stderr)
