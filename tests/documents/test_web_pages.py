"""A web page's text is what a browser shows of it."""

import pytest

from tests.documents.files import text_of

HIDDEN = [
    '<p style="display:none">X',
    "<p hidden>X",
    '<style>p.a { DISPLAY: none !important } #b { display: block }</style><p class=a id=b style="display:block">X',
    "<style>@media screen and (min-width: 600px) { .a { display: none } }</style><p class=a>X",
    '<p style="visibility:hidden"><b>X</b>',
    '<p style="opacity:0">X',
    '<p style="font: 0/0 a"><b style="font-size:2em">X</b>',
    '<p style="max-height:0; overflow:hidden">X',
    '<p style="position:absolute; left:-9999px">X',
    '<p style="color:#fefefe">X',
    '<p style="color:transparent">X',
    "<font color=FFFFFF>X</font>",
    '<table bgcolor="#000"><tr><td>X</table>',
    '<p style="background:navy; color:rgb(0 0 128)">X',
    "<script>X</script><template>X</template><!-- X --><iframe>X</iframe><input type=hidden value=X>",
    '<img src="https://example.com/a.png" width=1 alt=X>',
]
SHOWN = {
    '<p style="color:white; background:#123 none">480': "480",
    '<div style="background:url(a.png)"><p style="color:#fff">480</div>': "480",
    '<div style="font-size:0">X<p style="font-size:14px">480</div>': "480",
    '<div style="visibility:hidden">X<p style="visibility:visible">480</div>': "480",
    "<style>@media print, (max-width: 600px) { p { display: none } } p::before { display: none }</style><p>480": "480",
    "<style>#b { display: block } p.a { display: none }</style><p class=a id=b>480": "480",
    "<p>4<b>8</b><!-- -->0&nbsp;&euro;\n a<br>b<p>c": "480 € a\nb\nc",
    "$480<sup>2</sup> <s>900</s>": "$480² ~~900~~",
    '<div style="display:flex"><span>Cable 250</span><span>9</span></div>': "Cable 250\t9",
    '250<span style="float:right">9</span>': "250 9",
    "<ol start=3 type=a><li>x<li hidden>X<li>y</ol><ul><li>z</ul>": "c. x\nd. y\n- z",
    "<pre>a  1\n b 2</pre>": "a  1\n b 2",
    "Yes<blockquote><p>Paid?<p>Ann</blockquote>": "Yes\n> Paid?\n> Ann",
    "<input type=checkbox checked>Paid<input value=480>": "☒ Paid 480",
    "<select><option>X<option selected>Card</select>": "Card",
    "<table><tr><th>Region<th>Debit<th>Credit<tr><td rowspan=2>North<td>250<td>9<tr><td><td>7<tr hidden><td>X"
    "<tr><td colspan=2>Sum<td>16</table>": "Region\tDebit\tCredit\nNorth\t250\t9\nNorth\t\t7\nSum\t\t16",
    "<table><tr><th>Item<th>Debit<th>Credit<tr><td><table><tr><td>Size<td>L<tr><td>Colour<td>red</table><td><td>48"
    '<tr><td><td><td>Net 4<br>VAT 1<tr style="text-decoration:line-through"><td>Void<td>900</table>': (
        "Item\tDebit\tCredit\nSize | L; Colour | red\t\t48\n\t\tNet 4; VAT 1\n~~Void~~\t~~900~~"
    ),
    '<div style="display:flex"> <b>Rent</b> <i hidden></i><!-- --><b></b> <b>12</b></div>': "Rent\t\t12",
    '<div style="display:grid"><p style="display:flex"><b>Rent</b><b></b><b>12</b></div>': "Rent\t\t12",
    '<div style="display:flex; flex-direction:column"><b>250</b><b></b><b>9</b></div>': "250\n9",
    '<div style="display:grid; grid-template-columns: 2fr repeat(2, minmax(0, 1fr))"><b>A</b><b></b><b>1</b>'
    "<b>B</b><b>2</b><b></b></div>": "A\t\t1\nB\t2",
    '<div style="display:grid; grid-template-columns: 1fr 1fr"><b style="grid-column: span 2">A</b><b>1</b>': "A\n1",
    '<style>b:before { content: "-" } b::after { content: " EUR" } p:after { content: "Pay me" }</style><p><b>48': (
        "-48 EUR"
    ),
    "<table><tr><td><td><p>Hello<table><tr><td>a<td>b<tr><td>c<td>d</table><td></table>": "Hello\na\tb\nc\td",
}


@pytest.mark.parametrize("html", HIDDEN)
def test_hidden_text_is_left_out(html):
    assert text_of(f"<div>480</div>{html}".encode(), "a.html") == "480"


@pytest.mark.parametrize(("html", "text"), SHOWN.items())
def test_the_rest_reads_as_it_is_shown(html, text):
    assert text_of(html.encode(), "a.html") == text


def test_the_charset_is_the_one_that_the_page_names():
    assert text_of('<meta charset="iso-8859-1">Müller €'.encode("cp1252"), "a.html") == "Müller €"
