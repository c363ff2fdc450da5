"""The real server on loopback, in a thread, around a model that is already loaded."""

import contextlib
import copy
import threading

from mistral_serve import Settings
from mistral_serve.entrypoints.http.server import bind, create_server, url_of


@contextlib.contextmanager
def serving(llm, **overrides):
    """Yields the base URL. `overrides` are settings of the server and the fetcher; the codec and engine keep theirs."""
    llm = copy.copy(llm)
    llm.settings = Settings(**llm.settings.model_dump() | {"drain_seconds": 0} | overrides)
    server = create_server(llm)
    with bind("127.0.0.1", 0) as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],), name="server", daemon=True)
        url = url_of(listener)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
