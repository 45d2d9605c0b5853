"""The text of a web page or a Word document, as a reader sees it."""

import re

from gpt.data.formats.office import opening_office_file
from gpt.data.formats.records import reading
from gpt.data.sources.parts import File
from gpt.errors import GraftError

MAX_HTML_CHARS = 2**26
_POWER = re.compile(r"[-+\u2212]?\d")


def markup_text(file: File) -> str:
    if file.format == ".docx":
        import mammoth

        with opening_office_file(file), file.path.open("rb") as document:
            page = mammoth.convert_to_html(document, convert_image=lambda image: []).value
    else:
        with reading(file) as text:
            page = text.read(MAX_HTML_CHARS + 1)
    if len(page) > MAX_HTML_CHARS:
        raise GraftError(f"{file} has over {MAX_HTML_CHARS:,} characters: split it")
    try:
        return _html_text(page, keeps_spaces=file.format == ".docx")
    except RecursionError:
        raise GraftError(f"{file} cannot be read: its tags are nested too deeply") from None


def _html_text(page: str, keeps_spaces: bool) -> str:
    from inscriptis.css_profiles import STRICT_CSS_PROFILE
    from inscriptis.html_engine import Inscriptis
    from inscriptis.html_properties import Display, WhiteSpace
    from inscriptis.model.config import ParserConfig
    from inscriptis.model.html_element import HtmlElement
    from inscriptis.model.tag import CustomHtmlTagHandlerMapping
    from lxml import etree

    # Browsers show what follows these optional tags, and lxml drops it.
    page = re.sub(r"(?i)</(body|html)\s*>", "", page)
    # Without huge_tree, whatever follows a long text or deep nesting is dropped.
    tree = etree.fromstring(page.encode(), etree.HTMLParser(encoding="utf-8", huge_tree=True))
    if tree is None:
        return ""
    for raised in tree.iter("sup"):
        previous = raised.getprevious()
        if previous is None:
            before = raised.getparent().text or ""
        else:
            before = previous.tail or previous.text or ""
        # Written level, a power would join its base, and 10^2 become 102.
        if before[-1:].isdigit() and _POWER.match("".join(raised.itertext())):
            raised.text = f"^{raised.text or ''}"
    # A cell to a line: drawn side by side, the sentences of neighbouring cells would interleave.
    cell = HtmlElement(display=Display.block)
    table = {"table": cell, "tr": STRICT_CSS_PROFILE["p"], "td": cell, "th": cell}
    undrawn = CustomHtmlTagHandlerMapping(
        {tag: lambda *_: None for tag in table}, {tag: lambda *_: None for tag in table}
    )
    css = STRICT_CSS_PROFILE | table
    if keeps_spaces:
        css["body"] = HtmlElement(whitespace=WhiteSpace.pre)
    config = ParserConfig(css, custom_html_tag_handler_mapping=undrawn)
    return Inscriptis(tree, config).get_text().strip("\n")
