"""app.py with the real SDK's decorators, called as the platform calls it."""

import base64
import gc
import json
import subprocess
import sys
import threading
import weakref

import pytest

pytest.importorskip("inferless", reason="the SDK does not install on Python 3.13")

from app import InferlessPythonModel, RequestObjects, ResponseObjects
from mistral_serve import LLM, InvalidRequest, Settings, SetupError
from mistral_serve.protocols.flat_fields import FlatFields
from testbed import documents, pictures, scripted
from tests.inferless.world import ROOT


def serving(llm):
    """The app around a model that is already loaded."""
    model = InferlessPythonModel()
    model.llm = llm
    return model


@pytest.fixture
def mapped(monkeypatch):
    """The requests that the app hands to the engine."""
    requests, real = [], LLM.map
    monkeypatch.setattr(LLM, "map", lambda llm, given: real(llm, [requests.append(each) or each for each in given]))
    return requests


def test_the_request_class_and_the_translation_have_the_same_fields_and_the_class_no_defaults():
    assert RequestObjects().model_dump() == dict.fromkeys(FlatFields.model_fields)


@pytest.mark.parametrize("name", ["image_url", "promt"])
def test_an_unknown_field_is_refused_by_name(default_llm, name):
    with pytest.raises(ValueError, match=name):
        RequestObjects(**{name: "a"})
    assert serving(default_llm).infer([{name: "a"}])[0]["generated_text"] == f"{name}: no such option"


def test_importing_the_app_loads_nothing_that_the_clis_environment_lacks():
    code = "import sys, app; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout

    assert not {"torch", "pydantic_settings", "PIL", "httpx2", "huggingface_hub"} & set(loaded.split())


def test_a_replica_starts_from_its_variables_and_finalize_frees_it(miniature, monkeypatch, caplog):
    caplog.set_level("ERROR", "bitsandbytes")  # pytest would keep its warning, and with it every frame of the start
    monkeypatch.setenv("MISTRAL_SERVE_MODEL", str(miniature))
    before = set(threading.enumerate())
    model = InferlessPythonModel(kv_cache_tokens=1024)
    model.finalize()  # as after a start that failed

    model.initialize()
    response = model.infer(RequestObjects(max_tokens=100))
    engine_threads = [thread for thread in set(threading.enumerate()) - before if "engine" in thread.name]
    llm = weakref.ref(model.llm)
    model.finalize()
    model.finalize({"as": "the docs also call it"})
    gc.collect()

    assert (response.completion_tokens, response.finish_reason) == (100, "length")
    assert [thread.is_alive() for thread in engine_threads] == [False]
    assert llm() is None


@pytest.mark.parametrize(
    ("settings", "error"),
    [({"model": "/no/such/folder"}, "model: there is no folder"), ({"quantization": "int8"}, "quantization: ")],
)
def test_a_bad_setting_stops_the_start(settings, error):
    with pytest.raises(SetupError, match=f"^{error}"):
        InferlessPythonModel(**settings).initialize()


@pytest.mark.parametrize(
    ("picture", "prompt", "expected"),
    [
        (pictures.word("HELLO"), "What word is written in the picture?", "hello"),
        (pictures.circle("blue"), "What colour is the circle?", "blue"),
    ],
    ids=["word", "colour"],
)
@pytest.mark.runtime
def test_in_nf4_the_demo_model_reads_a_word_and_a_colour(demo_llm, picture, prompt, expected):
    request = RequestObjects(prompt=prompt, image_urls=pictures.data_url(picture), max_tokens=16)

    response = serving(demo_llm).infer(request)

    assert demo_llm.settings.quantization == "nf4"
    assert expected in response.generated_text.lower()
    assert prompt not in response.generated_text


def test_the_response_is_the_python_apis_reply(default_llm):
    picture = pictures.noise(90, 60)
    sampling = {"temperature": 1.2, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1.3, "seed": 3, "max_tokens": 8}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [pictures.image_part(picture), "What is it?"]},
    ]
    fields = {"prompt": "What is it?", "system_prompt": "Be brief.", "image_urls": pictures.data_url(picture)}

    default_llm.chat(messages, max_tokens=1)  # so that both find the same in the cache
    response = serving(default_llm).infer(RequestObjects(**fields, **sampling, do_sample=True))

    reply = default_llm.chat(messages, **sampling)
    assert json.loads(response.model)["name"] == default_llm.model_name
    assert response == ResponseObjects(
        generated_text=reply.text,
        finish_reason="length",
        prompt_tokens=len(reply.prompt_token_ids),
        completion_tokens=8,
        model=response.model,
    )


def test_an_answer_fits_json_schema(default_llm):
    schema = {"type": "object", "properties": {"ok": {"const": 1}}, "required": ["ok"], "additionalProperties": False}

    response = serving(default_llm).infer(RequestObjects(json_schema=json.dumps(schema)))

    assert (json.loads(response.generated_text), response.finish_reason) == ({"ok": 1}, "stop")


def test_the_default_limit_holds_the_record_of_a_full_page(default_llm, mapped):
    line = {"description": "Shielded cable, 250 m", "quantity": 12, "unit_price": 1348.25, "total": 16179.5}
    page = json.dumps({"number": "INV-2027-00417", "customer": "Brandt Logistik GmbH", "lines": [line] * 50})

    serving(default_llm).infer(RequestObjects(json_schema='{"type": "null"}'))

    assert len(default_llm._codec.vocabulary.encode(page)) < mapped[0].max_tokens


def test_near_the_end_of_the_context_the_default_max_tokens_shrinks_and_another_is_refused(miniature):
    fields = RequestObjects(prompt="word " * 200).model_dump()  # with every None filled in, as `infer` may get it
    with LLM(Settings(model=str(miniature), kv_cache_tokens=256)) as llm:
        response = serving(llm).infer(RequestObjects(**fields))
        with pytest.raises(InvalidRequest, match=r"^max_tokens: "):
            serving(llm).infer(RequestObjects(**fields | {"max_tokens": 99}))

    assert (response.prompt_tokens + response.completion_tokens, response.finish_reason) == (256, "length")


def test_a_pdf_is_read_as_the_python_api_reads_it(default_llm):
    url = "data:application/pdf;base64," + base64.b64encode(documents.text_pdf("One", "Two", box="0 0 595 20")).decode()
    content = [{"type": "file", "file": {"file_data": url}}, "Sum it up."]

    default_llm.chat([{"role": "user", "content": content}], max_tokens=1)  # so that both find the same in the cache
    response = serving(default_llm).infer(
        RequestObjects(prompt="Sum it up.", system_prompt="", image_urls=url, max_tokens=4)
    )

    reply = default_llm.chat([{"role": "user", "content": content}], max_tokens=4, temperature=0)
    assert (response.generated_text, response.prompt_tokens) == (reply.text, len(reply.prompt_token_ids))


@pytest.mark.parametrize(
    ("fields", "roles", "max_tokens"),
    [
        ({}, ["user"], 4096),
        ({"max_tokens": 100}, ["user"], 100),
        ({"system_prompt": "Be brief."}, ["system", "user"], 4096),
        ({"think": False}, ["system", "user"], 3072),
    ],
)
def test_the_defaults_let_a_reasoning_model_think(reasoner_llm, mapped, fields, roles, max_tokens):
    response = serving(reasoner_llm).infer(RequestObjects(**fields))

    (request,) = mapped
    assert ([message.role for message in request.messages], request.max_tokens) == (roles, max_tokens)
    assert response.generated_text == ("" if "think" in fields else scripted.ANSWER)  # off its script, it just stops


BAD = [
    ({"top_p": 2}, "top_p: "),
    ({"image_urls": "data:image/png;base64,aGk="}, r"image_urls\[0\]: "),
    ({"image_urls": str(ROOT / "examples" / "sign.png")}, r"image_urls\[0\]: .*http"),  # never a local file
    ({"image_urls": "data:application/pdf;base64,JVBERi0xLjcK"}, r"image_urls\[0\]: .*PDF"),
    ({"prompt": "word " * 9000}, "prompt: .*context"),
    ({"max_tokens": 9000}, "max_tokens: .*ask for fewer$"),
    ({"json_schema": '{"type": "sandwich"}'}, "json_schema: "),
    ({"json_schema": '{"const": "one two three"}', "max_tokens": 2}, "max_tokens: the JSON was cut off after 2 tokens"),
]


@pytest.mark.parametrize(("fields", "error"), BAD)
def test_a_lone_bad_request_raises_and_the_next_is_served(default_llm, fields, error):
    model = serving(default_llm)

    with pytest.raises(InvalidRequest, match=f"^{error}"):
        model.infer(RequestObjects(**fields))

    assert model.infer(RequestObjects(max_tokens=2)).completion_tokens == 2


def test_in_a_batch_each_gets_what_it_would_get_alone_and_errors_stay_in_place(miniature_llm):
    model = serving(miniature_llm)
    good = [RequestObjects(prompt=f"Count to {index}", max_tokens=index + 1) for index in range(len(BAD))]
    bad = [RequestObjects(**fields) for fields, _ in BAD]

    responses = model.infer([request for pair in zip(good, bad, strict=True) for request in pair])

    assert responses[::2] == [model.infer(request) for request in good]
    for request, response in zip(bad, responses[1::2], strict=True):
        with pytest.raises(InvalidRequest) as alone:
            model.infer(request)
        assert (response.finish_reason, response.generated_text) == ("error", str(alone.value))


def test_a_batch_is_in_the_engine_together(default_llm):
    batch = threading.Thread(target=serving(default_llm).infer, args=([RequestObjects(max_tokens=60)] * 4,))
    most = 0

    batch.start()
    while batch.is_alive():
        most = max(most, default_llm.stats().running)
        batch.join(0.002)

    assert most == 4


def test_a_batch_of_dicts_is_answered_with_dicts(default_llm):
    model = serving(default_llm)
    model.infer(RequestObjects(max_tokens=1))  # so that both find the same in the cache

    assert model.infer([{"max_tokens": 2}]) == [model.infer(RequestObjects(max_tokens=2)).model_dump()]
