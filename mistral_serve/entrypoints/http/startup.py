"""The server's life as a process: it answers from the start, while a thread loads the model."""

import logging
import os
import socket
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING

from mistral_serve.entrypoints.http.app import attach_model, create_loading_app
from mistral_serve.entrypoints.http.server import Server, Tls, allow_many_connections, url_of
from mistral_serve.settings import Settings

if TYPE_CHECKING:
    from mistral_serve.llm import LLM

log = logging.getLogger(__name__)


def load_and_serve(settings: Settings, listener: socket.socket, tls: Tls | None) -> None:
    """Serve until a signal comes. If the model fails to load, stop and raise its error."""
    app, url = create_loading_app(settings), url_of(listener, tls)
    server = Server(app, settings, tls)
    loaded: Future[LLM] = Future()

    def load() -> None:
        try:
            from mistral_serve.llm import LLM

            llm = LLM(settings)
            llm.warm_up()
            attach_model(app, llm)
        except BaseException as error:
            loaded.set_exception(error)
            server.should_exit = True
        else:
            loaded.set_result(llm)
            log.info("Serving %s at %s", llm.model_name, url)

    allow_many_connections()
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
