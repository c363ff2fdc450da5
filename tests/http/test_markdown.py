"""The formatting of answers: it runs nothing, fetches nothing and loses nothing."""

import re
from html import escape
from html.parser import HTMLParser

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mistral_serve.entrypoints.http import markdown, page
from tests.http.helpers import refusal

TAGS = "a|blockquote|code|em|h[1-6]|hr|li|ol|p|pre|span|strong|table|tbody|td|th|thead|tr|ul"
ATTRIBUTES = {"class", "href", "rel", "start", "target", "title"}
PIECES = [
    *"\n\t`*_~[]()<>\"'\\|#-+=!.:a7 ", "\n\n", "    ", "**", "~~", "\\*", "\\|", "\\\n", " *a* ", " **b** ", " `c` ",
    "\n- ", "\n+ ", "\n1. ", "\n007) ", "4815162.", "\n> ", "\n## ", "\n---\n", "\n===\n", "\n```", "\n~~~",
    "\na|b\n-|-:\n", "\n|1|2|3|", "[a]: https://a.test/", "![a](", "[a](", "[](", "[a](https://a.test/)", ' "title")',
    "<script>", "<img src=x onerror=f()>", "<!-- a -->", "<a@b.test>", "&lt;", "&#x6a;", "javascript:f()",
    "data:image/png;base64,AA", "https://a.test/", "//a.test/", '" onclick="f()',
]  # fmt: skip
TEXTS = st.lists(st.sampled_from(PIECES), max_size=14).map("".join)

# The marks that each element stands for. Nothing else may be missing from the text.
MARKS = {
    "em": (r"\*", r"\*"), "strong": (r"\*\*", r"\*\*"), "code": ("`+", "`+"), "pre": ("", "(```+)?"),
    "hr": ("---+", ""), "th": (r"\|?", r"\|?"), "td": (r"\|?", r"\|?"), "thead": ("", "[-:|>]+"),
    **{f"h{level}": ("#" * level, "") for level in range(1, 7)},
}  # fmt: skip


class Sources(HTMLParser):
    """Makes a pattern of the texts, less their white space, from which this HTML could have come with no loss."""

    def __init__(self, html):
        super().__init__()
        self.pattern, self.open = "", []
        self.feed(html.replace("<pre><code>", "<pre>").replace("</code></pre>", "</pre>"))

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        before, after = MARKS.get(tag, ("", ""))
        if tag == "a":
            before, after = r"!?\[", re.escape(f"]({attributes['href']})")
        elif tag == "blockquote":
            before = ">"
        elif attributes.get("class") == "language":
            before = "```+"
        self.add(before)
        if tag != "hr":
            self.open.append((tag, after))

    def handle_endtag(self, tag):
        self.add(self.open.pop()[1])

    def handle_data(self, data):
        for word in data.split():
            self.add(re.escape(word))

    def add(self, pattern):
        in_quote = any(tag == "blockquote" for tag, _ in self.open)  # where each line may repeat the mark
        self.pattern += pattern + (">*" if pattern and in_quote else "")


def formatted(text):
    return markdown.MARKDOWN.render(text)


@given(TEXTS)
def test_formatted_text_runs_nothing_and_fetches_nothing(text):
    class Checker(HTMLParser):
        def handle_starttag(self, tag, attrs):
            assert re.fullmatch(TAGS, tag)
            assert dict(attrs).keys() <= ATTRIBUTES
            assert dict(attrs).get("href", "https://").startswith("https://")

    Checker().feed(formatted(text))


@settings(max_examples=500)
@given(TEXTS)
@example("1. a\n1. b\n7. c")
@example("a|b\n-|-\n1|2|3\n4|5")
@example("a|b\n-|-\nC:\\|D|2")
@example("```the answer is 7\n```")
def test_no_character_is_lost_but_the_marks_of_what_is_formatted(text):
    assert re.fullmatch(Sources(formatted(text)).pattern, "".join(text.split()))


@pytest.mark.parametrize(
    "text",
    [
        "4815162.", "-", "2*3*4 = 24", "2**3**4", "(a+b)*(c+d)*(e+f)", "长*宽*高", "2 * 3 * 4", r"C:\Users\_me\*.py",
        r"\\host\share\*a\*", r"\(x\) \[y\]", "*.py and *.*", "**/*.py and src/**", "*test*.py", "COUNT(*), MAX(*)",
        'Use "*" or "*".', "a.*, b.*, c", "f(*args, **kwargs)", "__init__ and _a_", "***", "___", "~~5~~", "~~~ a ~~~",
        "It`s Bob`s", "&lt; &amp; &#65;", "List<String>", "Ada <ada@a.test>", "> 5", ">= 5", ">>> f()", "#",
        "# of items", "## C #", "Total\n===", "a:\n  b:   1", "[a](javascript:f())", "[a](/metrics)", "[1]: Smith",
        "rm *test*", 'find . -name "*log*"', "5 *3* 2", "2 **3** 2",
        "[a](http\u017f://a.test)", "![a](data:image/png;base64,AA)", "[](https://a.test)", '[a](https://a.test "b")',
    ],
)  # fmt: skip
def test_what_need_not_be_a_mark_stays_as_it_was_written(text):
    assert formatted(text) == f"<p>{escape(text).replace('&#x27;', chr(39))}</p>\n"


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("**Total:** 5", "<strong>Total:</strong> 5"),
        ("(**-5%**), *so*.", "(<strong>-5%</strong>), *so*."),
        ("***Both***", "<em><strong>Both</strong></em>"),
        ("**A *b* `c*`**'s", "<strong>A *b* <code>c*</code></strong>'s"),
        ("这是**重点**内容", "<strong>重点</strong>"),
        ("# Title\n### 1. Step", "<h1>Title</h1>\n<h3>1. Step</h3>"),
        ("Steps:\n1. a\n   - b", '<ul>\n<li><span class="mark">-</span><p>b</p>'),
        ("> Said\n> twice\nby me", "<blockquote>\n<p>Said\ntwice</p>\n</blockquote>"),
        ("| a | b |\n|---|---|\n| Total |", "<td>Total</td>\n<td></td>"),
        ("[A](https://a.test/b_(c)).", '<a href="https://a.test/b_(c)"'),
    ],
)
def test_ordinary_markdown_is_formatted(text, part):
    assert part in formatted(text)


@pytest.mark.parametrize("mark", ["- ", "1. ", "> "])
def test_what_is_nested_very_deep_is_still_there(mark):
    assert "deep" in formatted(mark * 200 + "deep")


@pytest.mark.parametrize("row", ["a", "|", "a|a", "|" * 100])
def test_a_wide_table_of_short_rows_grows_only_with_its_text(row):
    text = "a|" * 100 + "\n" + "-:|" * 100 + f"\n{row}" * 100

    assert len(formatted(text)) < 30 * len(text)


def test_a_text_past_the_limit_is_refused(http):
    error = refusal(http.post(page.MARKDOWN_PATH, content="a" * (markdown.MAX_BYTES + 1)))
    assert "50,000 bytes" in error["message"]
