"""JSON that arrives in pieces, with its printed dates converted and all else as it was written."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from mistral_serve.chat.dates.clock import date_and_clock, iso_time
from mistral_serve.chat.dates.meanings import Doubts, Orders, figures_in, meanings, order_of, unsettled
from mistral_serve.chat.dates.places import DatePlaces, Place
from mistral_serve.documents.notation import UNKNOWN, Notation
from mistral_serve.schemas import ToolCallDelta

_LONGEST = 100  # characters, past which a string is no date
_ISO_START = re.compile(r"\d{4}-\d")
_RESTATED = re.compile(r"(.+) \((\d{4}-\d\d-\d\d)\)")


class DateReader:
    """Reads one JSON value. It holds back a date until it is whole, or is seen to be in ISO's form.

    After an ambiguous one it holds back everything, until another date shows the order or the value ends.
    """

    def __init__(self, root: Place, orders: Orders) -> None:
        """`orders` are those of the prompt's dates."""
        self.doubts: Doubts = {}  # those that nothing settled, which stay as they were printed
        self._orders = orders
        self._order = UNKNOWN  # that the value's own dates show
        self._place = root  # of the value that is being read, or comes next
        self._open: list[tuple[Place, int | None]] = []  # the objects around it, and the lists with its index
        self._wants_key = self._in_string = self._escaped = False
        self._key: list[str] = []
        self._date: str | None = None  # the string so far, while it may be a printed date
        self._text: list[str] = []  # that has not been passed on
        self._waiting: dict[int, str | None] = {}  # the places in `_text` of the ambiguous dates, and their formats

    def push(self, text: str, last: bool = False) -> str:
        for character in text:
            if self._in_string:
                self._inside(character)
            else:
                self._outside(character)
        if self._waiting and not self._open:
            self._settle()
        if last:  # what is still held was cut off, and stays as it was written
            self._text.append(self._date or "")
        elif self._waiting:
            return ""
        ready, self._text = self._text, []
        return "".join(ready)

    def _outside(self, character: str) -> None:
        self._text.append(character)
        if character == '"':
            self._in_string = True
            self._date = "" if self._place.format and not self._wants_key else None
        elif character in "{[":
            self._enter(self._place, None if character == "{" else 0)
        elif character in ",]}" and self._open:
            container, index = self._open.pop()
            self._wants_key = False
            if character == ",":
                self._enter(container, None if index is None else index + 1)

    def _enter(self, container: Place, index: int | None) -> None:
        self._open.append((container, index))
        self._wants_key = index is None
        if index is not None:
            self._place = container.within(index)

    def _inside(self, character: str) -> None:
        self._in_string = self._escaped or character != '"'
        self._escaped = character == "\\" and not self._escaped
        if self._date is None:
            self._text.append(character)
            if self._wants_key:
                self._read_key(character)
        elif not self._in_string:
            self._read_date(self._date)
        else:
            self._date += character
            if (self._place.format == "date" and _ISO_START.match(self._date)) or len(self._date) > _LONGEST:
                self._text.append(self._date)
                self._date = None

    def _read_key(self, character: str) -> None:
        if self._in_string:
            self._key.append(character)
        else:
            self._place = self._open[-1][0].within(_unescaped("".join(self._key)))
            self._key, self._wants_key = [], False

    def _read_date(self, written: str) -> None:
        kind = self._place.format
        printed = _parts(written, kind).printed
        self._order |= order_of([figures_in(printed)])
        if self._waiting and self._order:  # now, so that no later date counts, however the text is cut into pieces
            self._settle()
        if not self._order_for(printed) and len(meanings(printed, UNKNOWN)) > 1:
            self._waiting[len(self._text)] = kind
            self._text += [written, '"']
        else:
            self._text += [self._converted(written, kind), '"']
        self._date = None

    def _settle(self) -> None:
        for index, kind in self._waiting.items():
            self._text[index] = self._converted(self._text[index], kind)
        self._waiting = {}

    def _converted(self, written: str, kind: str | None) -> str:
        if kind == "time":
            return iso_time(_unescaped(written)) or written
        printed, chosen, time = _parts(written, kind)
        days = meanings(printed, self._order_for(printed))
        days = {day for day in days if day[2:] == chosen[2:]} or days  # a small model may take any century
        if len(days) == 1:
            return days.pop() + time
        if days:
            self.doubts[printed] = days
            return written.partition(" (")[0]
        return chosen + time if chosen else written

    def _order_for(self, printed: str) -> Notation:
        return self._orders.get(figures_in(printed)) or self._order


class ReplyDates:
    """Converts the dates of one reply's text, and of its calls' arguments."""

    def __init__(self, places: DatePlaces, orders: Orders, begun: str = "") -> None:
        """`begun` is the start of the reply, if the caller wrote it."""
        self._places, self._orders = places, orders
        self._answer = DateReader(places.answer, orders) if places.answer else None
        self._arguments: DateReader | None = None
        self._index, self._tool = 0, ""  # of the call that is being read
        # The caller's own text cannot be converted. And one that opens with a marker is not JSON from its start.
        answer, is_json = self._answer, not begun.lstrip().startswith("<")
        self.can_continue = not answer or (is_json and answer.push(begun) == begun and not answer.doubts)

    def text(self, text: str, last: bool) -> str:
        if self._answer:
            text = self._answer.push(text, last)
            if self._answer.doubts:
                raise unsettled("json_schema", self._answer.doubts)
        return text

    def calls(self, pieces: tuple[ToolCallDelta, ...], last: bool) -> tuple[ToolCallDelta, ...]:
        converted = []
        for piece in pieces:
            if piece.name:
                self._index, self._tool, root = piece.index, piece.name, self._places.tools.get(piece.name)
                self._arguments = DateReader(root, self._orders) if root else None
            converted.append(replace(piece, arguments=self._read_arguments(piece.arguments, False)))
        if last:
            converted.append(ToolCallDelta(self._index, arguments=self._read_arguments("", True)))
        return tuple(piece for piece in converted if piece.name or piece.arguments)

    def _read_arguments(self, text: str, last: bool) -> str:
        """A tool that is not strict gets an unsettled date as it is printed, and may ask the model about it."""
        if self._arguments:
            text = self._arguments.push(text, last)
            if self._arguments.doubts and self._tool in self._places.strict_tools:
                raise unsettled("tools", self._arguments.doubts)
        return text


class _Parts(NamedTuple):
    printed: str
    chosen: str  # the date as the model then gave it in ISO's form, if it did
    time: str  # in ISO's form, from its T on, if the format has one


def _parts(written: str, kind: str | None) -> _Parts:
    text, time = _unescaped(written), ""
    if kind == "date-time":
        date, clock = date_and_clock(text)
        text, time = (date, f"T{iso_time(clock)}") if clock else ("", "")
    both = _RESTATED.fullmatch(text)
    return _Parts(both[1], both[2], time) if both else _Parts(text, "", time)


def _unescaped(written: str) -> str:
    with suppress(ValueError):  # another server's answer need not be JSON
        return str(json.loads(f'"{written}"'))
    return written
