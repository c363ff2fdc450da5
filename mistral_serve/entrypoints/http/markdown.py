"""An answer's Markdown as HTML that runs nothing and fetches nothing."""

import math
import re

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token

from mistral_serve.errors import InvalidRequest
from mistral_serve.runtime.workers import Workers

MAX_BYTES = 50_000
# Apart from the workers that parse requests, so that formatting never holds up an answer.
WORKERS = Workers("markdown", {10_000: 1, math.inf: 1})


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Any other link stays as it was written. A relative one would lead into this server."""
        return re.match(r"https?://|mailto:", url, re.IGNORECASE) is not None


def _adjust(state: StateCore) -> None:
    for block in state.tokens:
        if alignment := block.attrs.pop("style", None):  # of a table's cell; the page's policy forbids inline styles
            block.attrs["class"] = str(alignment).removeprefix("text-align:")
        if block.children:
            block.children = [each for token in block.children for each in _picture_as_link(token)]
        for token in block.children or []:
            if address := token.attrs.pop("href", None):  # an empty one would lead to the page itself
                token.attrs.update(href=address, title=address, target="_blank", rel="noreferrer")


def _picture_as_link(token: Token) -> list[Token]:
    """A document can tell the model to put what it has read into a picture's address, which a browser would fetch."""
    if token.type != "image":
        return [token]
    address = str(token.attrs["src"])
    return [
        Token("link_open", "a", 1, attrs={"href": address}),
        Token("text", "", 0, content=token.content or address),
        Token("link_close", "a", -1),
    ]


# References are off: their definitions would vanish from the answer, and a few kilobytes of them unfold to gigabytes.
# A run of brackets costs time in proportion to `maxNesting`, of which a list takes two for each level.
_MARKDOWN = _Markdown("js-default", {"html": False, "breaks": True, "maxNesting": 40}).disable("reference")
_MARKDOWN.core.ruler.push("adjust", _adjust)


async def to_html(text: bytes | bytearray) -> str:
    if len(text) > MAX_BYTES:
        raise InvalidRequest("body", f"it is longer than the {MAX_BYTES:,} bytes that are formatted")
    return await WORKERS.run(len(text), _MARKDOWN.render, text.decode(errors="replace"))
