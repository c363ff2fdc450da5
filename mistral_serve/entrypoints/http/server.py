"""From a port to a running uvicorn, in steps, so that a bad port or certificate is found before the model loads."""

import ipaddress
import logging
import os
import socket
import ssl
import sys
import threading
import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI

from mistral_serve.entrypoints.http.app import attach_model, create_app, create_loading_app
from mistral_serve.entrypoints.http.connection import Connection
from mistral_serve.entrypoints.http.keys_file import read_keys
from mistral_serve.entrypoints.http.memory import settle_in
from mistral_serve.errors import SetupError
from mistral_serve.llm import LLM
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)

Tls = tuple[Path, Path | None]  # a certificate, and its key unless that is in the same file


def bind(host: str, port: int) -> socket.socket:
    # With IPPROTO_TCP spelt out, or asyncio leaves Nagle's algorithm on, which delays small writes by 40 ms.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
        listener.listen()
    except (OSError, OverflowError) as error:
        listener.close()
        raise SetupError(f"cannot listen on {host} port {port} ({error}); choose another --host or --port") from None
    return listener


def check_tls(tls: Tls) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*tls, password="")
    except OSError as error:
        raise SetupError(
            f"cannot load --tls-certificate and --tls-key ({error}); they must be a matching pair of PEM files, "
            "with no passphrase"
        ) from None


def check_key(settings: Settings, address: str) -> None:
    if settings.api_key is not None and not settings.api_key.get_secret_value().strip():  # as from --api-key "$UNSET"
        raise SetupError("api_key: it is blank; give a key, or leave the setting out")
    if settings.keys_file is not None:
        read_keys(Path(settings.keys_file))
    elif settings.api_key is None:
        # Settings take an empty variable for none. But this is what a missing secret leaves, and it must open no door.
        for name, value in os.environ.items():
            if name.upper() in ("MISTRAL_SERVE_API_KEY", "MISTRAL_SERVE_KEYS_FILE") and not value:
                raise SetupError(f"{name} is set but empty; give it a value, or unset it to serve without a key")
        if not (ipaddress.ip_address(address).is_loopback or settings.behind_gateway):
            raise SetupError(
                f"with no key, anyone who can reach {address} could use the model; set MISTRAL_SERVE_API_KEY, or give "
                "--keys-file. If the only way in is a gateway that checks a key of its own, set "
                "MISTRAL_SERVE_BEHIND_GATEWAY=true."
            )


def url_of(listener: socket.socket, tls: Tls | None = None) -> str:
    address, port = listener.getsockname()[:2]
    host = f"[{address}]" if ":" in address else address
    return f"{'https' if tls else 'http'}://{host}:{port}"


class Server(uvicorn.Server):
    def __init__(self, app: FastAPI, settings: Settings, tls: Tls | None = None) -> None:
        certificate, key = tls or (None, None)
        connection: Any = partial(Connection, header_seconds=settings.header_seconds)
        config = uvicorn.Config(
            app,
            http=connection,
            ssl_certfile=certificate,
            ssl_keyfile=key,
            timeout_graceful_shutdown=settings.drain_seconds,
            timeout_keep_alive=75,  # longer than clients and load balancers keep theirs, so that none uses a closed one
            ws="none",
            log_config=None,
            access_log=False,  # `RequestLog` writes the line
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        began = time.monotonic()
        requests, seconds = len(self.server_state.tasks), self.config.timeout_graceful_shutdown
        log.info("Draining: %d request(s) under way, with up to %d s to finish", requests, seconds)
        await super().shutdown(sockets)
        log.info("Stopped after %.1f s", time.monotonic() - began)


def create_server(llm: LLM, tls: Tls | None = None) -> Server:
    return Server(create_app(llm), llm.settings, tls)


def load_and_serve(settings: Settings, listener: socket.socket, tls: Tls | None) -> None:
    """Serve from the start, while a thread loads the model, until a signal comes. A failed load raises its error."""
    app, url = create_loading_app(settings), url_of(listener, tls)
    server = Server(app, settings, tls)
    loaded: Future[LLM] = Future()

    def load() -> None:
        try:
            llm = LLM(settings)
            llm.warm_up()
            settle_in()
            attach_model(app, llm)
        except BaseException as error:
            loaded.set_exception(error)
            server.should_exit = True
        else:
            loaded.set_result(llm)
            log.info("Serving %s at %s", llm.model_name, url)

    # Each connection takes a file descriptor. At the usual soft limit of 1,024, that many silent ones keep others out.
    if sys.platform == "linux":
        import resource

        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    log.info("Loading %s; until it is ready, 503 is the answer at %s", settings.model, url)
    try:
        threading.Thread(target=load, name="loading", daemon=True).start()
        server.run([listener])
    except (SystemExit, KeyboardInterrupt) as stop:
        if not loaded.done():
            # Python's own exit would wait for the download's threads, or abort in a thread that is inside torch.
            # A later start takes up a download that was cut short, and clears away a half-prepared folder.
            os._exit(130 if isinstance(stop, KeyboardInterrupt) else int(stop.code or 0))
        raise
    finally:
        if loaded.done():
            loaded.result().close()  # or the error of a failed load is raised
