"""The `mistral-serve` command. A module in COMMANDS has its help as its docstring, and imports heavy things late."""

import argparse
import logging
import os
import sys
from importlib import import_module

from mistral_serve import __version__
from mistral_serve.entrypoints.cli.options import missing_library
from mistral_serve.errors import MistralServeError

COMMANDS = ("ask", "chat", "serve", "keys", "batch", "eval", "prepare", "check", "plan", "deploy", "mlflow")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mistral-serve",
        description="Mistral Small 3.1, text and images, in 4-bit on one GPU. With no GPU, add --model demo.",
    )
    parser.add_argument("--version", action="version", version=f"mistral-serve {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=str(module.__doc__).partition("\n")[0], description=module.__doc__)
        command.set_defaults(run=getattr(module, "run", None))  # or each of its own commands has one
        module.add_arguments(command)
    return parser


def main(argv: list[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    log = logging.getLogger("mistral_serve")
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
    try:
        return args.run(args) or 0
    except MistralServeError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        print(f"error: {missing_library(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `mistral-serve ask ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
