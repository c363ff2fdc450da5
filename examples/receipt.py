"""From a picture of a receipt to a validated record. With no GPU, set MISTRAL_SERVE_MODEL=demo."""

import base64
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from mistral_serve import LLM


class Receipt(BaseModel):
    shop: str = Field(max_length=40)
    total: float = Field(ge=0)
    paid_by: Literal["cash", "card"]


picture = base64.b64encode(Path(__file__).with_name("receipt.png").read_bytes()).decode()
content = [
    {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}},
    {"type": "text", "text": "Read this receipt. Give the shop, the total and how it was paid, as JSON."},
]

with LLM() as llm:
    reply = llm.chat([{"role": "user", "content": content}], json_schema=Receipt, temperature=0, max_tokens=100)

if reply.finish_reason == "length":
    raise SystemExit("The reply was cut off; raise max_tokens.")
print(repr(Receipt.model_validate_json(reply.text)))
