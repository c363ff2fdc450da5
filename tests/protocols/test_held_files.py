"""A request may wait long for its turn. Whatever its format, it then holds a file's bytes, and not its base64 too."""

import base64
import json
import tracemalloc

import pytest

from mistral_serve import Settings
from mistral_serve.documents.data_urls import read_data_url
from mistral_serve.entrypoints.http.memory import keep_only_the_files
from mistral_serve.protocols import chat, messages, responses, tables, tensors

SIZE = 300_000
DATA = base64.b64encode(bytes(SIZE)).decode()
URL = f"data:image/png;base64,{DATA}"


def turns(part):
    return [{"role": "user", "content": [part]}]


def document(data, media_type):
    source = {"type": "base64", "media_type": media_type, "data": data}
    return {"messages": turns({"type": "document", "source": source}), "max_tokens": 1}


CHAT = {"messages": turns({"type": "image_url", "image_url": {"url": URL}})}
BODIES = {
    chat.Chat: CHAT,
    responses.Responses: {"input": turns({"type": "input_file", "file_data": URL})},
    messages.Messages: document(DATA, "image/png"),
    tables.Table: {"inputs": [CHAT]},
    tensors.Tensors: {"inputs": [{"name": "image_urls", "data": [URL]}]},
}


@pytest.mark.parametrize("wire", BODIES)
def test_a_waiting_request_holds_a_file_once(wire):
    body, settings = json.dumps(BODIES[wire]), Settings()
    wire(BODIES[wire], settings)  # its validators are built at first use
    tracemalloc.start()
    try:
        call = wire(json.loads(body), settings)
        keep_only_the_files(bytearray(), call.requests, settings)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert SIZE < held < 1.5 * SIZE


def test_a_documents_media_type_says_that_it_is_text():
    [part] = messages.Messages(document("YSxi", "text/csv"), Settings()).chat.messages[-1].content
    assert read_data_url(part.url, SIZE).media_type == "text/csv"
