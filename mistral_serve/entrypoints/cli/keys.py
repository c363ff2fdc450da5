"""Give each team a key of its own for the server.

A server that runs with --keys-file takes up a change within seconds.
"""

import argparse
import io
import sys
from pathlib import Path

from mistral_serve.entrypoints.cli.options import add_settings, read_settings
from mistral_serve.entrypoints.http import keys_file
from mistral_serve.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, run, meaning in (
        ("add", run_add, "print a new key, which is not shown again, and store its hash"),
        ("remove", run_remove, "make a key stop working"),
        ("list", run_list, "print each key's name, and when it was added"),
    ):
        step = steps.add_parser(name, help=meaning, description=f"{meaning.capitalize()}.")
        if name != "list":
            step.add_argument("name", metavar="NAME", help="the key's owner, as the log and the metrics show it")
        add_settings(step, ["keys_file"])
        step.set_defaults(run=run)


def run_add(args: argparse.Namespace) -> None:
    print(keys_file.add_key(_path(args), args.name))


def run_remove(args: argparse.Namespace) -> None:
    keys_file.remove_key(_path(args), args.name)


def run_list(args: argparse.Namespace) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale's encoding may lack a letter of a name
    for key in keys_file.read_keys(_path(args)):
        print(f"{key.name}\t{key.added.isoformat()}")


def _path(args: argparse.Namespace) -> Path:
    given = read_settings(args).keys_file
    if given is None:
        raise SetupError("name the file with --keys-file, or in MISTRAL_SERVE_KEYS_FILE")
    return Path(given)
