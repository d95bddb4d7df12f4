"""HTML and SVG. Every string is text, unless it is `Markup`."""

import functools
import html
from collections.abc import Iterable

from pygments import token
from pygments.lexers.python import PythonLexer

from xla_ws.utils.printable import printable

_LONGEST_LINE = 400
_TOKENS = {
    token.Comment: "comment",
    token.Keyword: "keyword",
    token.Operator.Word: "keyword",
    token.Number: "literal",
    token.String: "literal",
}
_LEXER = PythonLexer(ensurenl=False)


class Markup(str):
    __slots__ = ()


type Content = str | int | Iterable[Content] | None


def tag(name: str, /, *content: Content, **attributes: str | float | None) -> Markup:
    """`class_` stands for `class`, and `aria_label` for `aria-label`. None is left out."""
    pairs = (
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    end = "" if name == "meta" else f"{join(content)}</{name}>"
    return Markup(f"<{name}{''.join(pairs)}>{end}")


def join(content: Content) -> Markup:
    match content:
        case Markup():
            return content
        case str() | int():
            return Markup(html.escape(_visible(str(content))))
    return Markup("".join(map(join, content or ())))


def table(heads: Iterable[str], rows: Iterable[Iterable[Content]]) -> Markup:
    head = tag("thead", tag("tr", (tag("th", x) for x in heads)))
    body = tag("tbody", (tag("tr", (tag("td", x) for x in row)) for row in rows))
    return tag("div", tag("table", head, body), class_="scrolls")


def svg(width: float, height: float, label: str, *content: Content, class_: str) -> Markup:
    box = f"0 0 {width:.0f} {height:.0f}"
    size = f"--width: {width:.0f}px"
    picture = tag("svg", content, viewBox=box, style=size, aria_label=label, class_=class_)
    return tag("div", picture, class_="scrolls")


def hue(number: int) -> str:
    """A style for the nth of several things. The golden angle keeps any few of them apart."""
    return f"--hue: {(255 + 137.5 * number) % 360:.0f}"


def indent(line: str) -> str:
    """A style that indents a line of code, and its continuation further."""
    return f"--indent: {len(line) - len(line.lstrip())}ch"


def separated(parts: Iterable[Content], separator: Content) -> Markup:
    return Markup(join(separator).join(map(join, parts)))


def clipped(text: str, length: int) -> str:
    text = _visible(text[: length + 1])
    return text if len(text) <= length else f"{text[: length - 1]}…"


@functools.lru_cache(maxsize=4096)
def python(line: str) -> Markup:
    def coloured(kind: object, text: str) -> Content:
        style = next((name for family, name in _TOKENS.items() if kind in family), None)
        return tag("span", text, class_=style) if style else text

    return join(coloured(*x) for x in _LEXER.get_tokens(clipped(line, _LONGEST_LINE)))


def _attribute(value: str | float) -> str:
    return html.escape(_visible(value)) if isinstance(value, str) else f"{round(value, 1):g}"


def _visible(text: str) -> str:
    return text if text.isprintable() else "\n".join(map(printable, text.split("\n")))
