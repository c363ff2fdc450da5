"""A value's score against the exact probability, from toy models whose every way to write a reply can be listed."""

import json
import math
import random
from collections import defaultdict

import pytest

from mistral_serve.chat.confidence import Choice, field_confidence

END = b"\xfe"


class Toy:
    """It writes one of `texts`, each by its weight, and draws each token's length on its own."""

    def __init__(self, texts, lengths=(1, 2, 3, 5, 8)):
        self.texts = {text.encode() + END: weight for text, weight in texts.items()}
        self.lengths = lengths

    def next_tokens(self, written):
        rests = {text[len(written) :]: weight for text, weight in self.texts.items() if text.startswith(written)}
        tokens = defaultdict(float)
        for rest, weight in rests.items():
            for length in self.lengths:
                tokens[rest[:length].removesuffix(END)] += weight / sum(rests.values()) / len(self.lengths)
        return tokens

    def ways_to_write(self, text, written=b""):
        """Every tokenization, as its choices."""
        tokens = self.next_tokens(written)
        for token, probability in tokens.items():
            choice = Choice(token, probability, list(tokens.items()))
            if not token and written == text:
                yield [choice]
            elif token and text.startswith(written + token):
                yield from ([choice, *rest] for rest in self.ways_to_write(text, written + token))

    def some_ways(self, text, count=60):
        generator = random.Random(0)
        for _ in range(count):
            choices, written = [], b""
            while not choices or choices[-1].token:
                tokens = self.next_tokens(written)
                fitting = [token for token in tokens if (text.encode() + END).startswith(written + (token or END))]
                token = generator.choice(fitting)
                choices.append(Choice(token, tokens[token], list(tokens.items())))
                written += token
            yield choices

    def mass(self, holds):
        """By adding up every tokenization of every text whose value fits."""
        total = 0
        for text in self.texts:
            if holds(json.loads(text[:-1])):
                for way in self.ways_to_write(text[:-1]):
                    total += math.prod(choice.probability for choice in way)
        return total


def assert_scores(toy, text, expected):
    for choices in toy.some_ways(text):
        assert field_confidence(choices) == pytest.approx(expected), [c.token for c in choices]


def test_each_value_scores_its_probability_given_those_before_it_however_it_is_cut():
    toy = Toy({'["ab",1]': 5, '["ab",12]': 2, '["a",1]': 2, '["ac",7]': 1, "[null,1]": 4}, lengths=(1, 2, 3))
    for text in toy.texts:
        first, second = json.loads(text[:-1])
        same_first = toy.mass(lambda value, first=first: value[0] == first)
        same_both = toy.mass(lambda value, both=[first, second]: value == both)
        expected = {(0,): same_first, (1,): same_both / same_first}
        for choices in toy.ways_to_write(text[:-1]):
            assert field_confidence(choices) == pytest.approx({**expected, (): min(expected.values())})


def test_a_field_with_one_possible_value_scores_1_beside_a_doubtful_one():
    toy = Toy(
        {
            f'{{"kind":{a}"invoice",{b}"paid":{c}{paid}}}': weight
            for a in ("", " ")
            for b in ("", " ")
            for c in ("", " ")
            for paid, weight in (("true", 3), ("false", 1))
        }
    )
    for text in '{"kind": "invoice", "paid": true}', '{"kind":"invoice","paid":true}':
        assert_scores(toy, text, {("kind",): 1, ("paid",): 0.75, (): 0.75})


@pytest.mark.parametrize(
    ("value", "rival"),
    [
        ('"é"', '"è"'),  # they share their first byte
        ('"😀"', '"😁"'),
        (r'"a\""', '"a"'),
        (r'"a\\"', r'"a\n"'),
        ('"a b"', '"ab"'),  # a space counts inside a string
        ('", "', '","'),
        ('""', '" "'),
        ("1", "10"),
        ("10", "1"),
        ("1", "1.5"),
        ("-1e5", "-1e50"),
        ("1.5e10", "1.5e1"),
        ("null", '"null"'),
        ("[]", "[1]"),
        ("{}", "null"),
    ],
)
def test_close_values_are_told_apart(value, rival):
    toy = Toy({f'{{"ü\\"": {value}, "z": 0}}': 7, f'{{"ü\\"": {rival}, "z": 0}}': 3})
    assert_scores(toy, f'{{"ü\\"": {value}, "z": 0}}', {('ü"',): 0.7, ("z",): 1, (): 0.7})


def test_a_bare_number_is_ended_by_the_stop_token():
    assert_scores(Toy({" 12": 3, "12": 3, " 120": 2, "120": 2}, lengths=[1]), " 12", {(): 0.6})


@pytest.mark.parametrize(("long", "short", "other"), [("2.50", "2.5", "2.55"), ("2.00", "2", "3")])
def test_idle_zeros_make_no_other_value(long, short, other):
    assert_scores(Toy({f"[{long}]": 4, f"[{short}]": 4, f"[{other}]": 2}), f"[{long}]", {(0,): 0.8, (): 0.8})


def test_a_further_zero_is_no_doubt_about_a_fraction():
    assert_scores(Toy({"[2.5]": 1, "[2.50]": 1}), "[2.5]", {(0,): 1, (): 1})


def test_a_lists_length_counts_for_the_list_and_not_for_its_items():
    toy = Toy({'{"a": [[1, 2]], "b": 0}': 6, '{"a": [[1]], "b": 0}': 1, '{"a": [[1, 2, 3]], "b": 0}': 3})
    items = {("a", 0, 0): 1, ("a", 0, 1): 1, ("b",): 1}
    assert_scores(toy, '{"a": [[1, 2]], "b": 0}', {**items, ("a", 0): 0.6, ("a",): 0.6, (): 0.6})


def test_a_key_that_might_have_been_there_counts_for_its_object():
    assert_scores(Toy({'{"a": 1}': 1, '{"a": 1, "b": 2}': 3}), '{"a": 1}', {("a",): 1, (): 0.25})


def test_tokens_that_were_too_unlikely_to_list_count_against_the_value():
    sure = [Choice(token, 1, []) for token in (b'"', b"")]
    choices = [Choice(b'"', 1, []), Choice(b"rare", 0.01, [(b"usual", 0.5)]), *sure]
    assert field_confidence(choices) == {(): pytest.approx(0.01)}


def test_a_probability_that_rounded_to_zero_spoils_only_its_own_value():
    choices = [Choice(b"[", 1, []), Choice(b"7,", 0, [(b"1", 1)]), Choice(b"2]", 1, []), Choice(b"", 1, [])]
    assert field_confidence(choices)[0,] == 0
    assert field_confidence(choices)[1,] == 1


@pytest.mark.parametrize("text", [b"", b'{"a": "cut', b"[TOOL_CALLS][]", b'"\xc3"', b"[" * 5000 + b"]" * 5000])
def test_what_is_not_whole_json_has_no_scores(text):
    assert field_confidence([Choice(text, 1, [])]) == {}


@pytest.mark.parametrize("temperature", [0, 5])
def test_through_the_engine_a_score_is_the_values_share_of_the_models_own_probabilities(miniature_llm, temperature):
    def ask(schema, **options):
        return miniature_llm.chat([{"role": "user", "content": "Hi"}], json_schema=schema, seed=1, **options)

    digits = list(range(1, 10))  # one token each
    token_ids = {digit: miniature_llm._codec.vocabulary.encode(str(digit))[0] for digit in digits}
    pushed = {digit: ask({"enum": digits}, logprobs=True, logit_bias={token_ids[digit]: 100}) for digit in digits}
    own = {digit: math.exp(reply.logprobs[0].logprob) for digit, reply in pushed.items()}  # from before the bias
    reply = ask({"enum": digits}, confidence=True, temperature=temperature)
    assert reply.confidence == {(): pytest.approx(own[int(reply.text)] / sum(own.values()), rel=1e-3)}

    forced = ask({"const": {"kind": ["crème brûlée 😀", 7]}}, confidence=True, logprobs=True, temperature=temperature)
    assert sum(token.logprob for token in forced.logprobs) < -20
    assert forced.confidence == pytest.approx(dict.fromkeys([(), ("kind",), ("kind", 0), ("kind", 1)], 1), abs=1e-3)
