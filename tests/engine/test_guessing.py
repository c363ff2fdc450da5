"""A guess leaves no trace in a grammar, and is never the reason why a request fails."""

import pytest
import torch

from mistral_serve import LLM, ChatRequest, InvalidRequest, Settings
from mistral_serve.engine.sampling import Draw, Sample
from mistral_serve.engine.sequence import Token
from mistral_serve.runtime.blocking import wait_for
from testbed.engines import drain, engine_for

HELLO = [{"role": "user", "content": "Hello"}]
BOOLEAN = {"type": "boolean"}
TOO_WIDE = {"type": "object", "properties": {f"k{n}": BOOLEAN for n in range(600)}}  # for llguidance, once it opens


def admitted(llm, properties, **options):
    schema = {"type": "object", "properties": properties}
    request = ChatRequest.parse({"messages": HELLO, "json_schema": schema, "temperature": 0, **options})
    [(sequence, _)] = wait_for(llm._admission.admit(request, 1))
    return sequence


def test_a_wrong_guess_at_one_key_does_not_lend_its_type_to_another(default_llm):
    def after(guess):
        sequence = admitted(default_llm, {"name": {"type": "string"}, "total": {"type": "integer"}})
        encode = sequence.constraint.shared.vocabulary.encode
        logits = torch.zeros(1, sequence.constraint.shared.size).index_fill_(1, torch.tensor(encode(' "')), 9)
        for piece, guessed in (('{"', encode(guess)), ("total", []), ('":', [])):
            sequence.append(Token(*encode(piece)))
            draws = [Draw(sequence, guessed[:taken]) for taken in range(len(guessed) + 1)]
            tokens = Sample(logits.expand(len(draws), -1), draws).read()
        return tokens

    assert after('name":') == after("")


def test_a_grammar_that_fails_where_it_dictates_spares_the_engine(miniature):
    schema = {"type": "object", "properties": {"a": BOOLEAN, "b": TOO_WIDE}, "required": ["a", "b"]}
    with LLM(Settings(model=str(miniature), device="cpu", kv_cache_tokens=8192)) as llm:
        with pytest.raises(InvalidRequest, match="cannot be enforced"):
            llm.chat(HELLO, json_schema=schema, temperature=0, max_tokens=20)
        assert llm.chat(HELLO, max_tokens=1).token_ids


def test_a_wrong_guess_that_a_grammar_fails_on_costs_the_request_nothing(default_llm, miniature):
    encode = default_llm._admission._codec.vocabulary.encode
    to_copy = [{"role": "user", "content": 'So:\n{"a": true, "b": {"k1": true}}'}]
    begun = {"messages": [*to_copy, {"role": "assistant", "content": '{"a": true,'}], "continue_final_message": True}
    bias = {encode(piece)[0]: weight for piece, weight in {' "': 100, "c": 100, "}": 50}.items()}

    def answer(prompt_lookup):
        engine, ends = engine_for(miniature, prompt_lookup=prompt_lookup, kv_cache_tokens=8192), []
        sequence = admitted(default_llm, {"a": BOOLEAN, "b": TOO_WIDE, "c": BOOLEAN}, **begun, logit_bias=bias)
        sequence.on_finish = ends.append
        engine.scheduler.waiting.append(sequence)
        drain(engine)
        return ends, sequence.token_ids[sequence.prompt_length :]

    assert answer(True) == ([None], answer(False)[1])
