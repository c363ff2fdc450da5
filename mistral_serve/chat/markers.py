"""Finding a string in text that arrives in pieces."""

from collections.abc import Sequence


class Markers:
    """Cuts text at the first of some strings, and holds back an end that may be the start of one."""

    def __init__(self, strings: Sequence[str], only_at_start: bool = False) -> None:
        self._strings = strings
        self._only_at_start = only_at_start
        self._held = ""
        self.found = ""

    def push(self, text: str, flush: bool) -> tuple[str, str | None]:
        """The text that is safe to show and, if a marker was found, what came after it."""
        text, self._held = self._held + text, ""
        if self._only_at_start and not any(string[: len(text)] == text[: len(string)] for string in self._strings):
            self._strings = ()
        matches = [(text.find(string), len(string)) for string in self._strings if string in text]
        if matches:
            start, length = min(matches)
            self.found = text[start : start + length]
            return text[:start], text[start + length :]
        safe = len(text) if flush else self._start_of_open_match(text)
        self._held = text[safe:]
        return text[:safe], None

    def _start_of_open_match(self, text: str) -> int:
        for start in range(len(text)):
            if any(string.startswith(text[start:]) for string in self._strings):
                return start
        return len(text)
