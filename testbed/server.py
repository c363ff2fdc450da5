"""The real server on loopback, in a thread, around a model that is already loaded."""

import contextlib
import threading

from mistral_serve.entrypoints.http.server import bind, create_server, url_of


def serving(llm):
    """Yields the base URL. For other settings than those of `llm`, serve a `sharing.variant` of it."""
    return running(create_server(llm))


@contextlib.contextmanager
def running(server):
    with bind("127.0.0.1", 0) as listener:
        url = url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],), name="server", daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
