"""Hold a conversation in the terminal."""

import argparse
import contextlib
import io
import os
import re
import shlex
import sys
from importlib import import_module

from mistral_serve.entrypoints.cli import terminal
from mistral_serve.entrypoints.cli.options import add_endpoint_options, add_request_options, add_settings
from mistral_serve.entrypoints.cli.responders import Respond
from mistral_serve.errors import EngineError, InvalidRequest
from mistral_serve.settings import GENERATION

HELP = '''\
/image PATH_OR_URL  attach an image to your next message
/clear              start a new conversation
/exit               leave, as Ctrl-D does
"""                 start or end a message of several lines
Ctrl-C              stop an answer'''


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = HELP, argparse.RawDescriptionHelpFormatter
    add_request_options(parser)
    add_endpoint_options(parser)
    add_settings(parser, GENERATION)


def run(args: argparse.Namespace) -> None:
    conversation = terminal.Conversation(args)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")  # a stray byte must not end the conversation
    with contextlib.suppress(ImportError):
        import_module("readline")  # gives `input` the arrow keys
    with conversation.start() as respond:
        terminal.note(HELP)
        while True:
            try:
                _take(_read_line("> "), conversation, respond)
            except EOFError:
                return
            except (InvalidRequest, EngineError) as error:
                terminal.note(f"error: {error}")
            except KeyboardInterrupt:
                if not sys.stdin.isatty():  # nobody is there to go on
                    raise
                terminal.note("\n[stopped; /exit or Ctrl-D leaves]")


def _take(line: str, conversation: terminal.Conversation, respond: Respond) -> None:
    command, _, argument = line.rstrip().partition(" ")
    if command in ("/exit", "/quit", "/bye"):
        raise EOFError
    if command == "/image":
        conversation.attach(_file_name(argument.strip()), "/image")
        terminal.note(f"[{len(conversation.attached)} attached to your next message]")
    elif command == "/clear":
        conversation.clear()
        terminal.note("[a new conversation]")
    elif command == "/help":
        terminal.note(HELP)
    elif re.fullmatch(r"/[a-z]+", command):
        raise InvalidRequest(command, "no such command; see /help, or put a space first to send it as text")
    elif text := _read_block(line[3:]) if line.startswith('"""') else line.strip():
        try:
            conversation.say(respond, text)
        except InvalidRequest as error:
            raise InvalidRequest(error.path, f"{error.cause} (/clear starts a new conversation)") from None


def _file_name(typed: str) -> str:
    if not typed:
        raise InvalidRequest("/image", "give a file or a URL after it")
    if not os.path.exists(typed):  # a file that is dragged into a terminal arrives quoted for the shell
        with contextlib.suppress(ValueError):
            (typed,) = shlex.split(typed)
    return typed


def _read_line(prompt: str) -> str:
    if sys.stdin.isatty() and sys.stdout.isatty():
        return input(prompt)
    if sys.stdin.isatty():  # `input` would put its prompt among the answers
        print(prompt, end="", file=sys.stderr, flush=True)
    return input().removeprefix("\ufeff").removesuffix("\r")


def _read_block(first_line: str) -> str:
    lines = [first_line]
    while not lines[-1].rstrip().endswith('"""'):
        try:
            lines.append(_read_line(". "))
        except EOFError:
            lines.append('"""')
    return "\n".join(lines).rstrip().removesuffix('"""').strip("\n")
