"""A caller's Lark grammar as one regular expression.

A custom tool's text is written inside a JSON string. llguidance allows for the escapes there in a pattern, and not in
a grammar. Most such grammars, like that of Codex's patches, have no recursion, so a pattern says as much.
"""

import json
import re

MAX_GROWTH = 20  # a rule is written out at each use, so a pattern could double with every line

_LITERAL = r'"(?:[^"\\\n]|\\.)*"'
_PIECE = re.compile(
    rf"""(?P<skipped>\s+|(?://|\#).*|->\s*\w+)
    |(?P<first>{_LITERAL})\s*\.\.\s*(?P<last>{_LITERAL})
    |(?P<literal>{_LITERAL})(?P<any_case>i?)
    |/(?P<regex>(?:[^/\\\n]|\\.)+)/(?P<flags>[imsux]*)
    |~\s*(?P<least>\d+)(?:\s*\.\.\s*(?P<most>\d+))?
    |(?P<name>[A-Za-z_]\w*)
    |(?P<mark>[()\[\]|?*+]|\{{[\d,]+\}})""",
    re.VERBOSE,
)
_RULE = re.compile(r"^[ \t]*[?!]?(\w+)(?:\.\d+)?[ \t]*:", re.MULTILINE)
_IMPORT = re.compile(
    r"^[ \t]*%import[ \t]+common(?:\.(\w+)(?:[ \t]*->[ \t]*(\w+))?|[ \t]*\(([\w\s,]*)\))", re.MULTILINE
)
_MARKS = {"(": "(?:", "[": "(?:", "]": ")?"}
_DECIMAL, _EXPONENT = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)", "[eE][+-]?[0-9]+"
_FLOAT = f"(?:[0-9]+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_COMMON = {
    "CR": r"\r", "LF": r"\n", "NEWLINE": r"(?:\r?\n)+", "WS": r"[ \t\f\r\n]+", "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]", "HEXDIGIT": "[0-9A-Fa-f]", "INT": "[0-9]+", "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL, "_EXP": _EXPONENT, "FLOAT": _FLOAT, "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+", "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[A-Za-z]", "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*", "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "SH_COMMENT": "#.*", "CPP_COMMENT": "//.*", "SQL_COMMENT": "--.*", "C_COMMENT": r"/\*[^*]*\*+(?:[^/*][^*]*\*+)*/",
}  # fmt: skip


def pattern_of(grammar: str) -> str | None:
    """None if no pattern says the same, as where a rule holds itself, or with `%ignore`."""
    imported = {
        alias or name: _COMMON[name]
        for one, alias, several in _IMPORT.findall(grammar)
        for name in re.findall(r"\w+", one or several)
        if name in _COMMON
    }
    grammar = _IMPORT.sub("", grammar)
    if re.search(r"^[ \t]*%", grammar, re.MULTILINE):
        return None
    rules = _RULE.split(grammar)[1:]  # names and bodies by turns
    writer = _Writer(dict(zip(rules[::2], rules[1::2], strict=True)), imported, MAX_GROWTH * len(grammar))
    try:
        return writer.rule("start")
    except (KeyError, RecursionError, ValueError):
        return None


class _Writer:
    def __init__(self, bodies: dict[str, str], patterns: dict[str, str], room: int) -> None:
        self._bodies, self._patterns, self._room = bodies, patterns, room

    def rule(self, name: str) -> str:
        if name not in self._patterns:
            body, pieces, place = self._bodies.pop(name), [], 0  # a rule that holds itself does not find itself
            while place < len(body):
                if not (match := _PIECE.match(body, place)):
                    raise ValueError("it is not Lark")
                pieces.append(self._piece(match))
                place, self._room = match.end(), self._room - len(pieces[-1])
                if self._room < 0:
                    raise ValueError("it grows too long")
            self._patterns[name] = "".join(pieces)
        return self._patterns[name]

    def _piece(self, match: re.Match[str]) -> str:
        if match["name"]:
            return f"(?:{self.rule(match['name'])})"
        if match["literal"]:
            return f"(?{match['any_case']}:{_escaped(match['literal'])})"
        if match["regex"]:
            return f"(?{match['flags']}:{match['regex']})"
        if match["first"]:
            return f"[{_escaped(match['first'])}-{_escaped(match['last'])}]"
        if match["least"]:
            return f"{{{match['least']},{match['most'] or match['least']}}}"
        return _MARKS.get(match["mark"], match["mark"] or "")


def _escaped(literal: str) -> str:
    literal = re.sub(r"\\.", lambda escape: r"\u00" if escape[0] == r"\x" else escape[0], literal)  # JSON has no \x
    return re.sub(r"[\\^$.|?*+()[\]{}-]", r"\\\g<0>", json.loads(literal))
