"""`mistral-serve chat`: a conversation in the terminal."""

import argparse
import contextlib
import io
import os
import re
import shlex
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from mistral_serve.entrypoints.cli import terminal
from mistral_serve.entrypoints.cli.options import add_request_options, add_settings
from mistral_serve.errors import EngineError, InvalidRequest
from mistral_serve.schemas import Part
from mistral_serve.settings import GENERATION

if TYPE_CHECKING:
    from mistral_serve.llm import LLM

HELP = '''\
/image PATH_OR_URL  attach an image to your next message
/clear              start a new conversation
/exit               leave, as Ctrl-D does
"""                 start or end a message of several lines
Ctrl-C              stop an answer'''


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "chat",
        help="hold a conversation in the terminal",
        description=f"Hold a conversation in the terminal.\n\n{HELP}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_request_options(parser)
    add_settings(parser, GENERATION)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    settings, options = terminal.read_arguments(args)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")  # a stray byte must not end the conversation
    with contextlib.suppress(ImportError):
        import_module("readline")  # gives `input` the arrow keys
    with terminal.load(settings) as llm:
        terminal.note(HELP)
        Conversation(llm, args.system, options).run()


class Conversation:
    def __init__(self, llm: "LLM", system: str | None, options: dict[str, Any]) -> None:
        self.llm = llm
        self.system = system
        self.options = options
        self.history = terminal.system_turn(system)
        self.attached: list[Part] = []

    def run(self) -> None:
        while True:
            try:
                self._take(_read_line("> "))
            except EOFError:
                return
            except InvalidRequest as error:
                terminal.note(f"error: {error}")
            except EngineError as error:
                if not self.llm.stats().alive:
                    raise
                terminal.note(f"error: {error}")
            except KeyboardInterrupt:
                if not sys.stdin.isatty():  # nobody is there to go on
                    raise
                terminal.note("\n[stopped; /exit or Ctrl-D leaves]")

    def _take(self, line: str) -> None:
        command, _, argument = line.rstrip().partition(" ")
        if command in ("/exit", "/quit", "/bye"):
            raise EOFError
        if command == "/image":
            self._attach(argument.strip())
        elif command == "/clear":
            self.history, self.attached = terminal.system_turn(self.system), []
            terminal.note("[a new conversation]")
        elif command == "/help":
            terminal.note(HELP)
        elif re.fullmatch(r"/[a-z]+", command):
            raise InvalidRequest(command, "no such command; see /help, or put a space first to send it as text")
        else:
            text = _read_block(line[3:]) if line.startswith('"""') else line.strip()
            if text:
                self._say(text)

    def _attach(self, name: str) -> None:
        if not name:
            raise InvalidRequest("/image", "give a file or a URL after it")
        if not os.path.exists(name):  # a file that is dragged into a terminal arrives quoted for the shell
            with contextlib.suppress(ValueError):
                (name,) = shlex.split(name)
        sent = sum(isinstance(part, Part) for message in self.history for part in message["content"])
        terminal.check_image_count(sent + len(self.attached) + 1, "/image", self.llm.settings)
        self.attached.append(terminal.file_part(name, "/image", self.llm.settings))
        terminal.note(f"[{len(self.attached)} attached to your next message]")

    def _say(self, text: str) -> None:
        """A turn that fails or is stopped leaves the history as it was. Its images stay attached for another try."""
        messages = [*self.history, terminal.user_turn(text, self.attached)]
        try:
            reply = terminal.answer(self.llm, terminal.make_request(messages, self.options))
        except InvalidRequest as error:
            raise InvalidRequest(error.path, f"{error.cause} (/clear starts a new conversation)") from None
        content = [{"type": "thinking", "thinking": reply.reasoning}, {"type": "text", "text": reply.text}]
        self.history = [*messages, {"role": "assistant", "content": content}]
        self.attached = []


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
