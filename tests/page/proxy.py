"""A reverse proxy on loopback, which does to a stream what real ones do."""

import contextlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.http.helpers import CHAT, PATIENCE, http_client

PREFIX = "/team/llm"
PASSED_BACK = ("Content-Type", "Content-Security-Policy")


class Handler(BaseHTTPRequestHandler):
    def forward(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if proxy.down or not self.path.startswith(f"{PREFIX}/"):
            return self.send_error(502)
        path = self.path.removeprefix(PREFIX)
        headers = {name: value for name, value in self.headers.items() if proxy.keeps_host or name != "Host"}
        if path == CHAT:
            proxy.asking.wait(PATIENCE)
        if path == CHAT and proxy.forced:
            body = json.dumps(json.loads(body) | proxy.forced).encode()
            headers["Content-Length"] = str(len(body))
        with proxy.client.stream(self.command, path, content=body, headers=headers) as response:
            self.send_response(response.status_code)
            for name in PASSED_BACK:
                self.send_header(name, response.headers.get(name, ""))
            with contextlib.suppress(ConnectionError):
                self.end_headers()
                if response.headers["Content-Type"].startswith("text/event-stream") and not proxy.buffers:
                    self.pass_events(filter(None, response.iter_lines()))
                else:
                    self.wfile.write(response.read())

    do_GET = do_OPTIONS = do_POST = forward

    def pass_events(self, lines):
        proxy = self.server
        for line in itertools.islice(lines, proxy.cut_after):
            proxy.flowing.wait(PATIENCE)
            self.wfile.write(proxy.write_event(line).encode())

    def log_message(self, *_):
        pass


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128
    down = False  # then it answers as nginx does for a server that is gone
    buffers = False  # then a stream comes all at once
    forced = None  # fields to put into each question
    cut_after = None  # a number of events
    keeps_host = False  # as nginx does not, and Caddy does

    def write_event(self, line):
        return f"{line}\n\n"


@contextlib.contextmanager
def proxy_before(url, tls=None):
    """Serves `url` under a prefix. A question waits while `asking` is cleared, and a stream while `flowing` is."""
    with Proxy(("127.0.0.1", 0), Handler) as proxy, http_client(url) as proxy.client:
        if tls:
            proxy.socket = tls.wrap_socket(proxy.socket, server_side=True, do_handshake_on_connect=False)
        proxy.url = f"{'https' if tls else 'http'}://127.0.0.1:{proxy.server_port}{PREFIX}"
        proxy.asking, proxy.flowing = threading.Event(), threading.Event()
        proxy.asking.set()
        proxy.flowing.set()
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.asking.set()
            proxy.flowing.set()
            proxy.shutdown()
