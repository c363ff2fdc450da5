"""Dates from someone else's server, whose grammar would garble a printed one and may not take our pattern.

It is first asked for any short string in a date's place. If converting that would take a guess, it is asked again.
"""

from dataclasses import replace
from typing import NamedTuple

from mistral_serve.chat.dates.meanings import Doubts, orders_in, unsettled
from mistral_serve.chat.dates.places import STRING_RULES, Place, find_dates
from mistral_serve.chat.dates.reader import DateReader
from mistral_serve.chat.grammar.dialects import standardized
from mistral_serve.chat.grammar.walk import Schema
from mistral_serve.endpoint.messages import Json
from mistral_serve.schemas import Reply

LONGEST = 40  # characters, with a weekday and a month's name


class FreeDates(NamedTuple):
    schema: Schema
    root: Place
    checked: Schema  # the caller's, in a dialect whose dates are checked, as those of drafts 4 and 6 are not


def free_dates(schema: Schema | None) -> FreeDates | None:
    if schema is None or not (dates := find_dates(free := standardized(schema))):
        return None
    if not (nodes := [node for node in dates.nodes if node["format"] == "date"]):  # jsonschema checks no times
        return None
    for node in nodes:
        for key in STRING_RULES:
            node.pop(key, None)
        node["maxLength"] = LONGEST
    return FreeDates(free, dates.root, {key: value for key, value in schema.items() if key != "$schema"})


def converted(replies: list[Reply], root: Place, messages: list[Json]) -> tuple[list[Reply], Doubts]:
    """Also the ambiguous dates, which stay as they are. `messages` are those that were sent."""
    contents = [message["content"] for message in messages]
    parts = [part.get("text", "") for content in contents if isinstance(content, list) for part in content]
    orders = orders_in(text for text in [*contents, *parts] if isinstance(text, str))
    readers = [DateReader(root, orders) for _ in replies]
    pairs = zip(replies, readers, strict=True)
    replies = [replace(reply, text=reader.push(reply.text, last=True)) for reply, reader in pairs]
    return replies, {date: days for reader in readers for date, days in reader.doubts.items()}


def require_settled(replies: list[Reply], doubts: Doubts) -> None:
    """Held to ISO's form, the model must have given each ambiguous date one of its meanings."""
    text = "".join(reply.text for reply in replies)
    left = {date: days for date, days in doubts.items() if not any(f'"{day}"' in text for day in days)}
    if left and all(reply.finish_reason != "length" for reply in replies):
        raise unsettled("json_schema", left)
