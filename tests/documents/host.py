"""An image host on loopback, whose every answer the test writes."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self)
        with contextlib.suppress(OSError):  # the client hangs up on purpose
            self.server.routes[self.path.partition("?")[0]](self)

    def log_message(self, *arguments):
        pass


class Host(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.routes, self.requests, self.closing = {}, [], threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def route(self, path, handle):
        self.routes[path] = handle
        return self.url + path

    def serve(self, path, body=b"", status=200, **headers):
        def handle(request):
            request.send_response(status)
            for name, value in headers.items():
                request.send_header(name.replace("_", "-"), str(value))
            request.end_headers()
            request.wfile.write(body)

        return self.route(path, handle)


@contextlib.contextmanager
def hosting(tls=None):
    with Host() as host:
        if tls:
            host.socket = tls.wrap_socket(host.socket, server_side=True)
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield host
        finally:
            host.closing.set()
            host.shutdown()
