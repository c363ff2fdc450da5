"""The Inferless platform around the real app, and a server of someone else's whose every answer a test may replace."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

KEY = "sk-7Jq2/wXz+91"
HANG_UP = object()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(content or "{}")
        request = SimpleNamespace(path=self.path, headers=self.headers, body=body, size=len(content), at=time.time())
        self.server.requests.append(request)
        if (answer := self.server.answer(request)) is HANG_UP:
            return
        status, body, headers = (*answer, {})[:3]
        with contextlib.suppress(OSError):  # a job that stops hangs up
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextlib.contextmanager
def answering(answer, path="/v1", tls=None):
    """`answer` takes a request, and gives a status, a body and maybe headers."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.requests = answer, []
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}{path}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def parts_of(request):
    contents = [message["content"] for message in request.body.get("messages", [])]
    return [part for each in contents for part in ([{"text": each}] if isinstance(each, str) else each)]


def question(request):
    return "".join(part.get("text", "") for part in parts_of(request))


def completion(request, text=None, *, picture_tokens=100, context=10**6, model="theirs", finish_reason="stop"):
    """As a plain server answers: with the question in capitals, a token for each word, and no option heeded."""
    if request.path.endswith("/models"):
        return 200, {"data": [{"id": model}]}
    tokens = sum(len(part["text"].split()) if "text" in part else picture_tokens for part in parts_of(request))
    message = {"role": "assistant", "content": question(request).upper() if text is None else text}
    usage = {"prompt_tokens": min(tokens, context), "completion_tokens": 2}
    return 200, {"model": model, "choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage}


def deployment(llm, *, batched):
    """As the platform's documentation has it, with Triton's refusals. Needs Inferless's SDK."""
    from app import InferlessPythonModel, RequestObjects
    from schemas.generate import payload

    app = InferlessPythonModel()
    app.llm = llm

    def answer(request):
        if request.headers["Authorization"] != f"Bearer {KEY}":
            return 401, {}
        fields = {tensor["name"]: tensor["data"][0] for tensor in request.body["inputs"]}
        if not fields.keys() <= RequestObjects.model_fields.keys() or request.body != payload(
            batched=batched, **fields
        ):
            return 400, {"error": "unexpected name, shape or datatype of an input"}
        try:
            response = app.infer([RequestObjects(**fields)])[0] if batched else app.infer(RequestObjects(**fields))
        except Exception as error:
            cause = f"Failed to process the request(s), message: {type(error).__name__}: {error}\n\nAt:\n  app.py(70)"
            return 500, {"error": cause}
        return 200, {"outputs": [{"name": name, "data": [value]} for name, value in response]}

    return answering(answer, "/v2/models/mistral_1/versions/1/infer")
