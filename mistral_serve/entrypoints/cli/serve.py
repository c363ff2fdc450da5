"""Serve OpenAI's, Inferless's and MLflow's formats over HTTP, with a page to try them."""

import argparse
import logging
import os
import signal
import sys
from pathlib import Path

from mistral_serve.entrypoints.cli.options import add_settings, read_settings
from mistral_serve.entrypoints.cli.terminal import quiet_libraries
from mistral_serve.errors import MistralServeError, SetupError
from mistral_serve.runtime.logs import configure_log
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sagemaker", nargs="?", type=_is_serve, metavar="without a flag", help=argparse.SUPPRESS)
    parser.add_argument("--host", default="127.0.0.1", help="0.0.0.0 lets in others, with a key (default: %(default)s)")
    parser.add_argument("--port", type=int, help="0 takes any free one (default: the variable PORT, or else 8000)")
    parser.add_argument("--tls-certificate", type=Path, metavar="FILE", help="serve HTTPS with this PEM chain")
    parser.add_argument("--tls-key", type=Path, metavar="FILE", help="the certificate's private key")
    add_settings(parser, Settings.model_fields)


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    configure_log(settings)
    quiet_libraries()
    try:
        _serve(args, settings)
    except Exception as error:
        if settings.log_format == "text":
            raise  # and is shown as any command's error is
        log.error("%s", error, exc_info=not isinstance(error, MistralServeError))
        return 1
    return 0


def choose_port(args: argparse.Namespace) -> int:
    if args.port is not None:
        return args.port
    port = os.environ.get("PORT") or ("8080" if args.sagemaker else "8000")
    try:
        return int(port)
    except ValueError:
        raise SetupError(f"the variable PORT must be a number, and it is {port!r}") from None


def _is_serve(word: str) -> bool:
    """SageMaker adds this word to an image's command."""
    if word != "serve":
        raise argparse.ArgumentTypeError(f"{word!r} is not recognized; name a model with --model")
    return True


def _serve(args: argparse.Namespace, settings: Settings) -> None:
    # Set early, since a container's first process ignores a signal that has no handler. uvicorn takes over while it
    # runs, drains, and then raises the signal again. A supervisor should see that as a clean stop.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from mistral_serve.entrypoints.http import server

    tls = (args.tls_certificate, args.tls_key) if args.tls_certificate else None
    if tls:
        server.check_tls(tls)
    elif args.tls_key:
        raise SetupError("--tls-key needs --tls-certificate")
    with server.bind(args.host, choose_port(args)) as listener:
        server.check_key(settings, listener.getsockname()[0])
        server.load_and_serve(settings, listener, tls)
