"""An answer's Markdown as HTML that runs nothing, fetches nothing and loses nothing.

Standard Markdown makes 234 of 2*3*4. Here a mark becomes formatting only where it can hardly mean anything else, and
all else stays as it was written: backslashes, entities, underscores, tags, references and a list's own numbers.
"""

import math
import re
from collections.abc import Sequence
from html import escape
from itertools import pairwise
from typing import Any

from markdown_it import MarkdownIt, rules_block, rules_inline
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.rules_core import StateCore
from markdown_it.token import Token

from mistral_serve.errors import InvalidRequest
from mistral_serve.runtime.workers import Workers

MAX_BYTES = 50_000
# Apart from the workers that parse requests, so that formatting never holds up an answer.
WORKERS = Workers("markdown", {10_000: 1, math.inf: 1})

_BLOCKS = {  # each rule, and how its first line must look
    "blockquote": (rules_block.blockquote, r"> +[^\d\s$€£=.+-]"),  # not "> 5"
    "fence": (rules_block.fence, r"```"),
    "heading": (rules_block.heading, r"(#(?! +[a-z\d])|##+) .*[^\s#]\s*$"),  # not "# of items"
    "hr": (rules_block.hr, r"---+\s*$"),
    "list": (rules_block.list_block, r"\S+\s+\S"),
}
_UNSPACED = "\u3000-\u9fff\uac00-\ud7af\uff00-\uffef"  # Chinese, Japanese and Korean
# Never one star, since italics look just like the pattern in `rm *test*`. Nor the powers in 2 **3** 2.
_OPENS = re.compile(rf"""(?!(?<=\d )\*+\d)((?<![^\s(\["'“‘«—])\*{{2,3}}\w|(?<![^\s({_UNSPACED}])\*{{2,3}}[^*./\\)])""")
_CLOSES = re.compile(rf"""(?<![/\\(])\*{{2,3}}(?![^\W{_UNSPACED}]|\*)""")
# To no other address: a relative one would lead into this server.
_LINK = re.compile(r"(?:(?<!\S)!)?\[([^\s\[\]][^\[\]]*)\]\(((?ai:https?://|mailto:)(?:[^\s()]|\([^\s()]*\))+)\)")


def _only_if(rule: Any, look: str) -> Any:
    def block(state: rules_block.StateBlock, line: int, end: int, silent: bool) -> bool:
        # The parser would drop what is nested 100 deep.
        return bool(state.level < 40 and re.match(look, getLine(state, line)) and rule(state, line, end, silent))

    return block


def _ends_block(state: rules_block.StateBlock, line: int, end: int, silent: bool) -> bool:
    """A quote ends at a line with no mark, and a table at a row that has extra cells or lacks very many.

    Else extra cells would be dropped, and the other two would cost the square of the text's length.
    """
    if state.parentType != "table":
        return silent and state.parentType == "blockquote"
    columns = next(count for count, token in enumerate(reversed(state.tokens)) if token.type == "tr_open") // 3
    row = getLine(state, line).strip()
    cells = escapedSplit(row)
    return len(cells) - (not cells[0]) - (not cells[-1]) > columns or columns > len(row)


def _emphasis(state: rules_inline.StateInline, silent: bool) -> bool:
    start, count = state.pos, len(state.delimiters)
    found = rules_inline.emphasis.tokenize(state, silent)
    for mark in state.delimiters[count:]:
        mark.open &= bool(_OPENS.match(state.src, start))
        mark.close &= bool(_CLOSES.match(state.src, start))
    return found


def _code(state: rules_inline.StateInline, silent: bool) -> bool:
    """Within a word, a backtick is an apostrophe."""
    return not re.match(r"[a-zA-Z\d`]", state.src[state.pos - 1 : state.pos]) and rules_inline.backtick(state, silent)


def _link(state: rules_inline.StateInline, silent: bool) -> bool:
    """A picture too: a document can tell the model to put what it has read into an address that would be fetched."""
    if link := _LINK.match(state.src, state.pos):
        state.push("link_open", "a", 1).attrs.update(href=link[2], title=link[2], target="_blank", rel="noreferrer")
        state.push("text", "", 0).content = link[1]
        state.push("link_close", "a", -1)
        state.pos = link.end()
    return bool(link)


def _adjust(state: StateCore) -> None:
    for token, after in pairwise(state.tokens):
        token.hidden = False  # so a list's text is in paragraphs too, which keep its spaces and lines
        if alignment := token.attrs.pop("style", None):  # of a table's cell; the page's policy forbids inline styles
            token.attrs["class"] = str(alignment).removeprefix("text-align:")
        if token.type in ("th_open", "td_open"):
            after.content = after.content.replace("|", "\\|")  # the table's rule took the backslash


class _Renderer(RendererHTML):
    def list_item_open(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        return f'<li><span class="mark">{tokens[index].info}{tokens[index].markup}</span>'

    def fence(self, tokens: Sequence[Token], index: int, *_: Any) -> str:  # type: ignore[override]
        language, code = escape(tokens[index].info.strip()), escape(tokens[index].content)
        return f'<p class="language">{language}</p><pre><code>{code}</code></pre>'


MARKDOWN = MarkdownIt("zero", {"maxNesting": 100}, renderer_cls=_Renderer)
MARKDOWN.enable([*_BLOCKS, "code", "table", "backticks", "emphasis", "link"])
for _name, _block in _BLOCKS.items():
    MARKDOWN.block.ruler.at(_name, _only_if(*_block), {"alt": ["paragraph", "blockquote"]})  # which it may interrupt
MARKDOWN.block.ruler.before("table", "ends_block", _ends_block, {"alt": ["blockquote"]})  # tables ask these too
for _name, _rule in {"backticks": _code, "emphasis": _emphasis, "link": _link}.items():
    MARKDOWN.inline.ruler.at(_name, _rule)
MARKDOWN.core.ruler.before("inline", "adjust", _adjust)


async def to_html(text: bytes | bytearray) -> str:
    if len(text) > MAX_BYTES:
        raise InvalidRequest("body", f"it is longer than the {MAX_BYTES:,} bytes that are formatted")
    return await WORKERS.run(len(text), MARKDOWN.render, text.decode(errors="replace"))
