"""One contract: through every way in, a request gets the Python API's answer, or the same cause of refusal."""

import asyncio
import base64
import json
import os
from dataclasses import dataclass
from unittest import mock

import httpx2
import openai
import pytest

from mistral_serve import ChatRequest, InvalidRequest
from mistral_serve.documents.data_urls import data_url
from mistral_serve.entrypoints.cli import main
from testbed import pictures
from testbed.documents import strip_pdf
from testbed.server import serving
from tests.documents.files import mail, paragraph, word
from tests.http.helpers import openai_client
from tests.support.sharing import engine_flags, lending, variant

MAIL = mail(html="<p>See both", offer_docx=word(paragraph("Total 41.50")), bill_pdf=strip_pdf("One"))
SYSTEM = "Answer briefly."
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}


class Refused(Exception):
    pass


@dataclass(frozen=True)
class Case:
    prompt: str = "Où est la gare? [INST]"
    image: str | None = None
    max_tokens: int = 24
    temperature: float = 0
    schema: dict | None = None
    cause: str | None = None  # of the refusal

    @property
    def messages(self):
        image = [{"type": "image_url", "image_url": {"url": self.image}}] if self.image else []
        content = [*image, {"type": "text", "text": self.prompt}]
        return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": content}]

    @property
    def options(self):
        return {"max_tokens": self.max_tokens, "temperature": self.temperature}

    @property
    def chat_body(self):
        shape = self.schema and {"type": "json_schema", "json_schema": {"name": "answer", "schema": self.schema}}
        return {"messages": self.messages, **self.options} | ({"response_format": shape} if shape else {})

    @property
    def responses_body(self):
        image = [{"type": "input_image", "image_url": self.image}] if self.image else []
        content = [*image, {"type": "input_text", "text": self.prompt}]
        shape = {"type": "json_schema", "name": "answer", "schema": self.schema} if self.schema else {"type": "text"}
        body = {"instructions": SYSTEM, "input": [{"role": "user", "content": content}], "text": {"format": shape}}
        return body | {"max_output_tokens": self.max_tokens, "temperature": self.temperature}

    @property
    def row(self):
        return {"messages": self.messages, "json_schema": self.schema, **self.options}

    @property
    def app_fields(self):
        fields = {"prompt": self.prompt, "system_prompt": SYSTEM, "image_urls": self.image}
        return fields | self.options | {"json_schema": self.schema and json.dumps(self.schema)}

    def flags(self, folder):
        flags = ["--system", SYSTEM, "--max-tokens", self.max_tokens, f"--temperature={self.temperature}"]
        if self.schema:
            (folder / "schema.json").write_text(json.dumps(self.schema))
            flags += ["--json-schema", folder / "schema.json"]
        return flags


CASES = {
    "text": Case(),
    "image": Case(image=pictures.data_url(pictures.noise(90, 60))),
    "pdf": Case(image=data_url(strip_pdf("One", "Two"))),
    "mail": Case(image="data:message/rfc822;base64," + base64.b64encode(MAIL).decode()),
    "cut-off pdf": Case(image=data_url(strip_pdf("One")[:-40]), cause="the PDF is cut off"),
    "schema": Case(schema=SCHEMA, max_tokens=80),
    "bad value": Case(temperature=-1, cause="greater than or equal to 0"),
    "not an image": Case(image="data:image/png;base64," + base64.b64encode(b"words").decode(), cause="not an image"),
    "damaged image": Case(image=pictures.data_url(pictures.noise(64, 64))[:4022], cause="cut off"),
    "too long": Case(prompt="word " * 30_000, cause="the prompt has 150,015 characters"),
    "bad schema": Case(schema={"type": "array", "uniqueItems": True}, cause="uniqueItems"),
}


@pytest.fixture(scope="module")
def url(llm):
    with serving(variant(llm)) as url:
        yield url


@pytest.fixture
def ways(llm, url, table_model, chat_model, tmp_path, capsys):
    from mlflow.exceptions import MlflowException

    def post(path, body):
        response = httpx2.post(url + path, json=body, timeout=120, trust_env=False)
        if response.status_code == 400:
            raise Refused(response.json()["error"]["message"])
        return response.raise_for_status().json()

    def command(*arguments):
        capsys.readouterr()
        with mock.patch.dict(os.environ), lending(llm):
            status = main([*map(str, arguments), *engine_flags(llm)])
        return status, *capsys.readouterr()

    def ask(case):
        status, out, err = command(
            "ask", case.prompt, *case.flags(tmp_path), *(["--image", case.image] if case.image else [])
        )
        if status:
            raise Refused(err)
        return out.removesuffix("\n")

    def batch(case):
        source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        source.write_text(json.dumps({"prompt": case.prompt, "image": case.image}))
        status, _, err = command("batch", source, target, *case.flags(tmp_path))
        row = json.loads(target.read_bytes()) if target.exists() else {"error": err}
        if status:
            raise Refused(row["error"])
        return row["generated_text"]

    def app(case):
        from app import InferlessPythonModel, RequestObjects

        model = InferlessPythonModel(**llm.settings.model_dump(exclude_unset=True))
        with lending(llm):
            model.initialize()
        return model.infer(RequestObjects(**case.app_fields)).generated_text

    def tensors(path, case):
        kinds = {str: "BYTES", int: "INT32", float: "FP64"}
        given = {name: value for name, value in case.app_fields.items() if value is not None}
        inputs = [{"name": n, "shape": [1], "datatype": kinds[type(v)], "data": [v]} for n, v in given.items()]
        return {item["name"]: item["data"][0] for item in post(path, {"inputs": inputs})["outputs"]}["generated_text"]

    def streamed(case):
        with openai_client(url) as client:
            chunks = client.chat.completions.create(model="any", stream=True, **case.chat_body)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    def responded(case):
        with openai_client(url) as client:
            return client.responses.create(model="any", **case.responses_body).output_text

    def responded_in_events(case):
        with openai_client(url) as client:
            events = client.responses.create(model="any", stream=True, **case.responses_body)
            return "".join(event.delta for event in events if event.type == "response.output_text.delta")

    def tokenized_and_completed(case):
        token_ids = post("/tokenize", {"messages": case.messages})["tokens"]
        return post("/v1/completions", {"prompt": token_ids, **case.options})["choices"][0]["text"]

    async def from_async_code(case):
        generation = await llm.submit_async(ChatRequest.parse(case.row))
        return "".join([delta.text async for delta in generation])

    def content(completion):
        return completion["choices"][0]["message"]["content"]

    def outcome(way, case):
        try:
            return way(case)
        except (Refused, InvalidRequest, MlflowException, openai.BadRequestError) as error:
            return Refused(str(error))

    every = {
        "python": lambda case: llm.chat(**case.row).text,
        "python, async": lambda case: asyncio.run(from_async_code(case)),
        "app": app,
        "ask": ask,
        "batch": batch,
        "/v1/chat/completions": lambda case: content(post("/v1/chat/completions", case.chat_body)),
        "/v1/chat/completions, streamed": streamed,
        "/v1/responses": responded,
        "/v1/responses, streamed": responded_in_events,
        "/v2 infer": lambda case: tensors("/v2/models/any/infer", case),
        "/v2 versioned infer": lambda case: tensors("/v2/models/any/versions/1/infer", case),
        "/invocations, chat": lambda case: content(post("/invocations", case.chat_body)),
        "/invocations, table": lambda case: post("/invocations", {"dataframe_records": [case.row]})["predictions"][0],
        "mlflow table": lambda case: table_model.predict([case.row])[0],
        "mlflow chat": lambda case: content(chat_model.predict(case.chat_body)),
    }
    for_text_alone = {"/tokenize, then /v1/completions": tokenized_and_completed}

    def outcomes(case):
        for name in ("python", "mlflow table", "mlflow chat"):  # a cached prompt rounds otherwise than a new one
            outcome(every[name], case)
        ways = every if case.image or case.schema else every | for_text_alone
        return {name: outcome(way, case) for name, way in ways.items()}

    return outcomes


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_way_in_gives_the_same_answer_or_the_same_cause(ways, case):
    pytest.importorskip("inferless", reason="the SDK does not install on Python 3.13")
    outcomes = ways(case)
    if case.cause:
        assert {
            name: got for name, got in outcomes.items() if not (isinstance(got, Refused) and case.cause in str(got))
        } == {}
    else:
        assert len(outcomes["python"]) > 5
        assert outcomes == dict.fromkeys(outcomes, outcomes["python"])
