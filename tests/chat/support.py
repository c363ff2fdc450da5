"""Short ways to write a conversation, and a stand-in for sampling that explores a grammar."""

import numpy as np

from mistral_serve import Settings
from mistral_serve.chat.dates.meanings import orders_in
from mistral_serve.chat.dates.reader import ReplyDates
from mistral_serve.chat.grammar.lark import date_places
from mistral_serve.documents.reading import read_documents
from mistral_serve.engine.constraints import next_masks
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.schemas import ChatRequest


def system(*content):
    return {"role": "system", "content": list(content)}


def user(*content):
    return {"role": "user", "content": list(content)}


def assistant(*content, calls=()):
    return {"role": "assistant", "content": list(content), "tool_calls": list(calls)}


def result(call_id, *content):
    return {"role": "tool", "content": list(content), "tool_call_id": call_id}


def call(call_id, name="get_weather", arguments='{"city": "Oslo"}'):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, parameters=None, description="", **more):
    function = {"name": name, "description": description, "parameters": parameters or {}}
    return {"type": "function", "function": function | more}


def request(*messages, **options):
    return ChatRequest.parse({"messages": messages or [user("Hello")], **options})


def encode(codec, *messages, context=100_000, **options):
    chat = request(*messages, **options)
    return codec.encode(chat, wait_for(read_documents(chat, Settings(), codec.longest_side)), context)


def shown(codec, token_ids):
    return b"".join(codec.vocabulary.tokens[id_] for id_ in token_ids).decode()


def grammar_of(codec, chat):
    return codec.grammar(codec.reply_rules(chat))


def constraint_for(codec, grammars, chat):
    return grammars[codec].compile(grammar_of(codec, chat))


def allowed(codec, constraint):
    return ~next_masks([constraint], len(codec.vocabulary.tokens) + 40).forbidden[0]


def accepts(codec, grammars, chat, *pieces):
    """Whether a reply of these texts and token ids may be written, and may end there."""
    matcher = constraint_for(codec, grammars, chat).matcher
    ids = [id_ for piece in pieces for id_ in (codec.vocabulary.encode(piece) if isinstance(piece, str) else [piece])]
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


def wander(codec, grammars, chat, seed):
    """A whole reply of random allowed tokens, which leans to those that close something so that it ends."""
    vocabulary, random = codec.vocabulary, np.random.default_rng(seed)
    constraint = constraint_for(codec, grammars, chat)
    closers = np.array([*vocabulary.stop_ids, *(vocabulary.encode(character)[0] for character in '"]},')])
    token_ids = []
    while not token_ids or token_ids[-1] not in vocabulary.stop_ids:
        assert len(token_ids) < 3000, shown(codec, token_ids[:200])
        mask = allowed(codec, constraint)
        closing = closers[mask[closers]]
        token_ids.append(int(random.choice(closing if len(closing) and random.random() < 0.4 else mask.nonzero()[0])))
        constraint.advance(token_ids[-1])
    return token_ids


def reader_of(codec, chat):
    places = (rules := codec.reply_rules(chat)) and date_places(rules)
    orders = orders_in(part.text for message in chat.messages for part in message.content)
    return codec.reader(chat, places and ReplyDates(places, orders))


def read(reader, token_ids):
    """The pieces of a reply, which ends early on a stop string as it does in the engine."""
    pieces = []
    for index, token_id in enumerate(token_ids):
        pieces.append(reader.push(token_id, last=index == len(token_ids) - 1))
        if pieces[-1].stopped:
            break
    return pieces


def calls_in(pieces):
    """Put streamed calls together as OpenAI's client does."""
    calls = []
    for delta in (delta for piece in pieces for delta in piece.tool_calls):
        if delta.index == len(calls):
            calls.append({"id": delta.id, "name": delta.name, "arguments": ""})
        else:
            assert (delta.id, delta.name) == ("", "")
        calls[delta.index]["arguments"] += delta.arguments
    return calls
