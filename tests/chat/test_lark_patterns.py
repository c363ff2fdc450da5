"""A Lark grammar's pattern takes the same texts as llguidance does from the grammar itself."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from mistral_serve.chat.grammar.lark_patterns import pattern_of

GRAMMARS = [
    'start: ("ADD " | "DELETE ") "a.txt"',
    'start: head line+ ["end"] // a comment\nhead: "** " /[a-z]+/ LF\nline: "+" /(.*)/ LF -> added\n%import common.LF',
    '\n?start: NUMBER "," NUMBER\n  | "n/a"i\nNUMBER: ("0".."9")~1..3',
    'start: /\\/\\/ [^\\r\\n]*/ "\\n" "\\"" "x"{2,3}',
    'start: N "\\x41\\\\x" /b/u LF ("a" .. "c")~ 2 .. 3\r\n%import common.INT -> N // digits\r\n%import common.LF\r\n',
    *(
        "start: " + ' ";" '.join(names.split()) + f"\n%import common ({', '.join(names.split())})"
        for names in (
            "HEXDIGIT DECIMAL FLOAT SIGNED_FLOAT NUMBER SIGNED_NUMBER _EXP",
            "LCASE_LETTER UCASE_LETTER ESCAPED_STRING C_COMMENT SH_COMMENT",
            "CPP_COMMENT",
            "SQL_COMMENT",
        )
    ),
]


@pytest.mark.parametrize("grammar", GRAMMARS)
@settings(max_examples=25)
@given(data=st.data())
def test_it_agrees_with_llguidance(codecs, grammars, grammar, data):
    codec, pattern = codecs["sentencepiece"], pattern_of(grammar)
    fitting = data.draw(
        st.from_regex(pattern, fullmatch=True, alphabet=st.characters(min_codepoint=9, max_codepoint=126))
    )
    place = data.draw(st.integers(0, len(fitting)))

    for text in (fitting, fitting[:place] + data.draw(st.sampled_from(["", *"x+1\n"])) + fitting[place + 1 :]):
        matcher = LLMatcher(grammars[codec].load_tables().tokenizer, grammar, log_level=0)
        ids = [codec.vocabulary.tokens.index(bytes([byte])) for byte in text.encode()]
        taken = matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()
        assert taken == bool(re.fullmatch(pattern, text))


@pytest.mark.parametrize(
    "grammar",
    [
        'start: "(" start? ")"',
        'start: "a" "b"\n%ignore " "',
        "start: missing",
        'start: "open',
        "start: a0\n" + "".join(f"a{n}: a{n + 1} a{n + 1}\n" for n in range(60)) + 'a60: "x"',
        "start: a0\n" + "".join(f"a{n}: a{n + 1}\n" for n in range(2000)) + 'a2000: "x"',
    ],
    ids=["recursive", "ignore", "undefined", "malformed", "doubling", "deep"],
)
def test_there_is_none_for_what_a_short_pattern_cannot_say(grammar):
    assert pattern_of(grammar) is None
