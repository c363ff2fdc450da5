"""A misspelt option is refused by name, and no key that others send on purpose is."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mistral_common.protocol.instruct.request import ChatCompletionRequest as MistralRequest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from mistral_serve import InvalidRequest, Settings
from mistral_serve.protocols.chat import Chat
from mistral_serve.protocols.completions import Completions
from mistral_serve.protocols.responses import Responses
from mistral_serve.protocols.tables import Table
from mistral_serve.protocols.tokenize import Tokenize
from mistral_serve.protocols.unsupported import UNSUPPORTED
from tests.http.helpers import HELLO

SETTINGS = Settings()
BODIES = {
    Chat: {"messages": HELLO},
    Completions: {"prompt": "Hi"},
    Responses: {"input": "Hi"},
    Tokenize: {"prompt": "Hi"},
    Table: {"inputs": [{"messages": HELLO}]},
}
# Of vLLM, SGLang, llama.cpp, Ollama, TGI, OpenRouter, LiteLLM, Anthropic, Cohere and their clients.
OF_OTHERS = """
    cache_prompt client_metadata context details do_sample extra_body format id_slot images inputs k keep_alive kwargs
    max_input_tokens max_length max_temp max_total_tokens min_keep min_temp mode models n_keep
    num_ctx num_predict options p parameters plugins priority provider raw reasoningEffort reasoningSummary
    repeat_last_n repetition_penalty_range request_id rid route samplers seq speed step steps stop_sequences
    stream_tokens streaming suffix temperature_last template timeout timings_per_token tokens top_h top_n top_n_tokens
    top_logprobs_num transforms truncate typical usage user
""".split()  # noqa: SIM905


def read(wire, **keys):
    return wire(BODIES[wire] | keys, SETTINGS).requests


@pytest.mark.parametrize(
    ("wire", "keys", "field", "meant"),
    [
        (Chat, {"max_token": 5}, "max_token", "max_tokens"),
        (Chat, {"maxTokens": 5}, "maxTokens", "max_tokens"),
        (Chat, {"temprature": 0}, "temprature", "temperature"),
        (Chat, {"temperature": 0.7, "temperatura": 0}, "temperatura", "temperature"),
        (Chat, {"response_fromat": {"type": "json_object"}}, "response_fromat", "response_format"),
        (Chat, {"max_completions_tokens": 5}, "max_completions_tokens", "max_completion_tokens"),
        (Chat, {"reasoning_efort": "none"}, "reasoning_efort", "reasoning_effort"),
        (Chat, {"cache_slat": "a"}, "cache_slat", "cache_salt"),
        (Chat, {"top-p": 0.5}, "top-p", "top_p"),
        (Chat, {"stops": ["."]}, "stops", "stop"),
        (Chat, {"tool": [{"name": "f"}]}, "tool", "tools"),
        (Chat, {"response_format": {"type": "json_object", "shema": {}}}, "response_format.shema", "schema"),
        (Chat, {"stream_options": {"include_usge": True}}, "stream_options.include_usge", "include_usage"),
        (Completions, {"max_token": 5}, "max_token", "max_tokens"),
        (Responses, {"instruction": "Be brief."}, "instruction", "instructions"),
        (Responses, {"text": {"fromat": {"type": "json_object"}}}, "text.fromat", "format"),
        (Tokenize, {"add_special_token": False}, "add_special_token", "add_special_tokens"),
        (Table, {"param": {"max_tokens": 5}}, "param", "params"),
        (Table, {"params": {"temprature": 0}}, "params.temprature", "temperature"),
    ],
)
def test_a_misspelt_option_is_refused_with_its_right_name(wire, keys, field, meant):
    with pytest.raises(InvalidRequest, match=f"did you mean `{meant}`") as refusal:
        read(wire, **keys)

    assert refusal.value.field == field


@given(st.sampled_from([name for name in Chat.takes.model_fields if len(name) > 6 and name != "messages"]), st.data())
def test_any_letter_left_out_of_a_long_name_is_noticed(name, data):
    place = data.draw(st.integers(0, len(name) - 1))

    with pytest.raises(InvalidRequest, match=f"did you mean `{name}`"):
        read(Chat, **{name[:place] + name[place + 1 :]: 1})


@pytest.mark.parametrize("wire", [Chat, Completions, Responses])
def test_no_key_of_another_client_or_server_is_taken_for_a_misspelling(wire):
    official = [
        chat_create_params.CompletionCreateParamsStreaming,
        completion_create_params.CompletionCreateParamsStreaming,
        response_create_params.ResponseCreateParamsStreaming,
    ]
    keys = {key for kind in official for key in kind.__annotations__} | {*MistralRequest.model_fields, *UNSUPPORTED}
    causes = {}
    for key in keys.union(OF_OTHERS):
        try:
            read(wire, **{key: "x"})
        except InvalidRequest as error:
            causes[key] = error.cause

    assert len(keys) > 100
    assert [key for key, cause in causes.items() if "did you mean" in cause] == []


@pytest.mark.parametrize("keys", [{"max_token": None}, {"maxTokens": 5}])
def test_a_misspelling_that_could_change_nothing_passes(keys):
    assert read(Chat, max_tokens=5, **keys) == read(Chat, max_tokens=5)


def test_a_tables_other_columns_may_have_any_name():
    assert read(Table, inputs=[{"messages": HELLO, "temprature": 21.5, "seeds": 3}]) == read(Table)
