"""The detokenizer, with stop strings, and the parser of tool calls."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mistral_serve.chat import ReplyReader
from mistral_serve.chat.tools.as_text import ToolsAsText
from mistral_serve.chat.tools.tekken_v7 import TekkenV7Tools
from mistral_serve.schemas.tokens import Vocabulary
from tests.chat.support import calls_in, read, request

STOP, MARKER = 0, 1
TEXTS = st.text("ab é🦒\n", max_size=30)
AWKWARD = st.text('ab"\\{}[],: é🦒', max_size=8) | st.just('", "arguments": ')
VALUES = st.recursive(
    st.none() | st.integers() | AWKWARD,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(AWKWARD, inner, max_size=3),
    max_leaves=6,
)


def cut_anywhere(data, *stretches):
    """A vocabulary, and the ids of these bytes cut into tokens at random. An integer stands for itself."""
    tokens, token_ids = [b"</s>", b"[TOOL_CALLS]"], []
    random = data.draw(st.randoms(use_true_random=True))
    for stretch in stretches:
        if isinstance(stretch, int):
            token_ids.append(stretch)
            continue
        while stretch:
            length = random.choice([1, 1, 2, 3, 7, 60])
            token_ids.append(len(tokens))
            tokens.append(stretch[:length])
            stretch = stretch[length:]
    return Vocabulary(tokens, frozenset({STOP, MARKER}), frozenset({STOP}), list), token_ids


@given(st.binary(min_size=1, max_size=30) | TEXTS.filter(bool).map(str.encode), st.data())
def test_the_pieces_add_up_to_the_decoded_bytes(raw, data):
    vocabulary, token_ids = cut_anywhere(data, raw)

    assert "".join(piece.text for piece in read(ReplyReader(vocabulary), token_ids)) == raw.decode(errors="replace")


@settings(max_examples=500)
@given(TEXTS, st.lists(st.text("ab é🦒", min_size=1, max_size=4), max_size=3), st.data())
def test_a_reply_ends_at_the_first_stop_string_and_leaks_none_of_it(text, stop, data):
    vocabulary, token_ids = cut_anywhere(data, text.encode(), STOP)

    pieces = read(ReplyReader(vocabulary, stop), token_ids)

    def text_of(count):
        return b"".join(vocabulary.tokens[id_] for id_ in token_ids[:count] if id_ != STOP).decode(errors="ignore")

    written = text_of(len(pieces))
    end = min((written.find(string) for string in stop if string in written), default=None)
    assert "".join(piece.text for piece in pieces) == written[:end]
    assert pieces[-1].stopped == any(string in text for string in stop)
    assert not any(string in text_of(len(pieces) - 1) for string in stop)


def test_only_what_may_start_a_stop_string_is_held_back():
    vocabulary = Vocabulary([b"one EN", b"D", b"S", b" EN"], frozenset(), frozenset(), list)

    pieces = read(ReplyReader(vocabulary, ["END."]), [0, 1, 2, 3])

    assert [piece.text for piece in pieces] == ["one ", "", "ENDS", " EN"]


@pytest.mark.parametrize("marker", [MARKER, "<tool_calls>"])
@given(
    st.lists(
        st.tuples(st.sampled_from(["f", "arguments", "get-2_x"]), st.dictionaries(AWKWARD, VALUES, max_size=3)),
        min_size=1,
        max_size=3,
    ),
    st.booleans(),
    st.data(),
)
def test_calls_come_out_as_they_were_written_however_they_are_cut(marker, calls, with_ids, data):
    extra = {"id": "abc123XYZ"} if with_ids else {}
    written = json.dumps([{"name": name, "arguments": values, **extra} for name, values in calls], ensure_ascii=False)
    before = ["Well é".encode(), MARKER, written.encode()] if marker == MARKER else [(marker + written).encode()]
    vocabulary, token_ids = cut_anywhere(data, *before, STOP)
    tool_format = TekkenV7Tools(vocabulary) if marker == MARKER else ToolsAsText()
    reader = ReplyReader(vocabulary, ["name", "é!"], tool_format.call_reader(after_text=False))

    pieces = read(reader, token_ids)

    found = calls_in(pieces)
    assert [(call["name"], json.loads(call["arguments"])) for call in found] == calls
    assert len({call["id"] for call in found if re.fullmatch("[a-zA-Z0-9]{9}", call["id"])}) == len(calls)
    assert "".join(piece.text for piece in pieces) == ("Well é" if marker == MARKER else "")
    assert reader.called_tools


@given(st.sampled_from(["<", "<tool", "<tool_call> x", "see <tool_calls>[]"]), st.data())
def test_text_that_only_resembles_the_marker_is_text(text, data):
    vocabulary, token_ids = cut_anywhere(data, text.encode())
    reader = ReplyReader(vocabulary, calls=ToolsAsText().call_reader(after_text=False))

    assert "".join(piece.text for piece in read(reader, token_ids)) == text
    assert not reader.called_tools


@pytest.mark.parametrize("model", ["transplant", "demo", "sentencepiece"])
def test_each_tokens_bytes_are_what_the_tokenizer_decodes(codecs, model):
    tokenizer, vocabulary = codecs[model]._encoder.pretrained.backend_tokenizer, codecs[model].vocabulary
    first = vocabulary.encode("a")  # SentencePiece drops the space of a first token

    decoded = tokenizer.decode_batch([[*first, id_] for id_ in range(len(vocabulary.tokens))], False)

    assert ["a" + token.decode(errors="replace") for token in vocabulary.tokens] == decoded


@pytest.mark.parametrize(
    ("model", "expected"), [("miniature", " Żółw 🦒"), ("demo", "Żółw 🦒"), ("sentencepiece", "Żółw 🦒")]
)
def test_a_reply_is_the_answer_alone(codecs, model, expected):
    vocabulary = codecs[model].vocabulary
    spare_row = len(vocabulary.tokens)
    token_ids = [min(vocabulary.control_ids), *vocabulary.encode(" Żółw 🦒"), spare_row, *vocabulary.stop_ids]

    assert "".join(piece.text for piece in read(codecs[model].reader(request()), token_ids)) == expected
