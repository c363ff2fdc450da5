import contextlib
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from testbed import pictures
from testbed.server import serving
from tests.support.sharing import variant

CHAT, INFER, INVOCATIONS = "/v1/chat/completions", "/v2/models/any/versions/1/infer", "/invocations"
PATIENCE = 120  # seconds; nothing is timed, so this only keeps a broken test from hanging


def user(*content):
    return [{"role": "user", "content": content[0] if len(content) == 1 and isinstance(content[0], str) else content}]


HELLO = user("Hello there.")
SHORT = {"messages": HELLO, "max_tokens": 4, "temperature": 0}
ENDLESS = {"messages": HELLO, "temperature": 0}  # the miniature goes on until its context is full


def inputs(**fields):
    kinds = {str: "BYTES", int: "INT32", float: "FP64", bool: "BOOL"}
    return {"inputs": [{"name": k, "shape": [1], "datatype": kinds[type(v)], "data": [v]} for k, v in fields.items()]}


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def http_client(url, **options):
    return httpx2.Client(base_url=url, timeout=PATIENCE, trust_env=False, **options)


def openai_client(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http_client(url))


@contextlib.contextmanager
def served(llm, **overrides):
    """A server of its own, and a client for it. The client's `llm` is the one that is served."""
    llm = variant(llm, **overrides)
    with serving(llm) as url, http_client(url) as client:
        client.llm = llm
        yield client


def connect(http):
    address = urlsplit(str(http.base_url))
    return socket.create_connection((address.hostname, address.port), timeout=PATIENCE)


def send_raw(http, path, body, length=None, key=None):
    """Send a POST and read nothing. To close the socket is to hang up. A longer `length` leaves the body open."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection = connect(http)
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {length or len(body)}\r\n"
    head += f"Authorization: Bearer {key}\r\n\r\n" if key else "\r\n"
    connection.sendall(head.encode() + body)
    return connection


def events(response):
    """The values of a stream's events, with its `[DONE]` as that string."""
    *blocks, rest = response.text.split("\n\n")
    assert rest == ""
    assert all(block.startswith("data: ") for block in blocks)
    return ["[DONE]" if block == "data: [DONE]" else json.loads(block[6:]) for block in blocks]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def metric(http, name, **labels):
    """The sum of a metric's samples that have these labels."""
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples if sample.name == f"mistral_serve:{name}")
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.01)


def is_idle(llm):
    stats = llm.stats()
    return stats.running == stats.waiting == stats.blocks_used == 0


@contextlib.contextmanager
def image_host():
    """Serves a picture. `/held` answers only once `release` is set, and `/hops/N` after N redirects."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host.paths.append(self.path)
            if self.path.startswith("/held"):
                host.release.wait(PATIENCE)
            hops = int(self.path.removeprefix("/hops/")) if self.path.startswith("/hops/") else 0
            with contextlib.suppress(ConnectionError):
                self.send_response(302 if hops else 200)
                self.send_header("Location", f"/hops/{hops - 1}")
                self.end_headers()
                self.wfile.write(host.picture)

        def log_message(self, *_):
            pass

    class Host(ThreadingHTTPServer):
        request_queue_size = 128

    with Host(("127.0.0.1", 0), Handler) as host:
        host.url, host.picture = f"http://127.0.0.1:{host.server_port}", pictures.encoded(pictures.noise(40, 30))
        host.paths, host.release = [], threading.Event()
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield host
        finally:
            host.release.set()
            host.shutdown()
