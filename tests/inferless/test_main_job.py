"""From a document to its record, on a real model and our kernels, with no setting and no option changed."""

import json
import random

import pytest

pytest.importorskip("inferless", reason="the SDK does not install on Python 3.13")

from app import InferlessPythonModel, RequestObjects
from benchmarks.fields import NULL, NUMBER, TEXT, invoice, record, right_fields

pytestmark = pytest.mark.runtime

INVOICES = [invoice(random.Random(seed)) for seed in range(8)]


@pytest.fixture(scope="module")
def app():
    model = InferlessPythonModel(model="HuggingFaceTB/SmolLM2-360M-Instruct")
    model.initialize()
    yield model
    model.finalize()


@pytest.mark.parametrize("total", [NUMBER, {"anyOf": [TEXT, NULL]}], ids=["a number", "a string or null"])
def test_seven_of_eight_invoices_give_the_right_record(app, total):
    schema = json.dumps(record(number=TEXT, customer=TEXT, total=total))
    prompts = [f"Extract the invoice number, the customer and the total.\n\n{text}" for text, _ in INVOICES]

    responses = app.infer([RequestObjects(prompt=prompt, json_schema=schema) for prompt in prompts])

    records = [json.loads(response.generated_text) for response in responses]
    right = [all(right_fields(found, truth)) for found, (_, truth) in zip(records, INVOICES, strict=True)]
    assert sum(right) >= 7, records
    assert app.llm.stats().kernels["matmul"].startswith(("c-", "triton"))


def test_an_amount_that_the_model_would_quote_is_no_null_and_a_null_is_weighed_against_a_number(app):
    def total(last_line):
        prompt = f"Extract the invoice.\n\nInvoice number: INV-2041\nBill to: Marlow & Finch Ltd\n{last_line}"
        schema = record(number=TEXT, customer=TEXT, total={"type": ["number", "null"]})
        reply = app.llm.chat([{"role": "user", "content": prompt}], json_schema=schema, temperature=0, confidence=True)
        return json.loads(reply.text)["total"], reply.confidence["total",]

    (amount, _), (nothing, confidence) = total("Amount due: $4821.37"), total("Status: draft")

    assert (amount, nothing) == (4821.37, None)
    assert confidence < 0.9  # this small model gives a number about one chance in three
