"""Answer one question, about pictures and PDFs too.

The answer is streamed to stdout, and all else goes to stderr.
"""

import argparse
import sys

from mistral_serve.entrypoints.cli import terminal
from mistral_serve.entrypoints.cli.options import add_endpoint_options, add_request_options, add_settings
from mistral_serve.errors import InvalidRequest, errors_renamed
from mistral_serve.protocols.answer_bounds import whole_text
from mistral_serve.settings import GENERATION


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", help="the question, or - to read it from stdin")
    parser.add_argument(
        "--image", action="append", default=[], metavar="PATH_OR_URL", help="a picture or a document; may be repeated"
    )
    add_request_options(parser)
    add_endpoint_options(parser)
    add_settings(parser, GENERATION)


def run(args: argparse.Namespace) -> None:
    conversation = terminal.Conversation(args)
    prompt = _read_stdin() if args.prompt == "-" else args.prompt
    if not prompt.strip() and not args.image:
        raise InvalidRequest("prompt", "it is empty")
    for number, image in enumerate(args.image, start=1):
        conversation.attach(image, f"--image {number}" if len(args.image) > 1 else "--image")
    with conversation.start() as respond:
        request, reply = conversation.say(respond, prompt)
    with errors_renamed(lambda error: error.at("--max-tokens")):
        whole_text(request, reply)


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError as error:
        raise InvalidRequest("prompt", f"stdin is not UTF-8 text ({error})") from None
