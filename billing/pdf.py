"""Draws an invoice as a PDF, with ReportLab."""

import io
import threading
from functools import cache
from itertools import groupby
from pathlib import Path
from xml.sax.saxutils import escape

from django.conf import settings
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.ttfonts import TTFError, TTFont
from reportlab.platypus import Paragraph, SimpleDocTemplate, Spacer, Table

from kimo.core.errors import Unavailable

FONT = "Text"
# ReportLab's own font has only Western European letters.
DEJAVU, BUNDLED_FONT = Path("/usr/share/fonts/truetype/dejavu/DejaVuSans.ttf"), "Vera.ttf"
# PDF viewers supply these CJK fonts. Each has the characters of the encoding beside it.
CJK_FONTS = {"HeiseiKakuGo-W5": "shift_jis", "STSong-Light": "gbk", "HYGothic-Medium": "euc_kr"}
MARGIN = 50
WIDTH = A4[0] - 2 * MARGIN - 12
TABLE_STYLE = [("FONT", (0, 0), (-1, -1), FONT, 8.5), ("VALIGN", (0, 0), (-1, -1), "TOP")]

# Threads share the font, which keeps state about the characters of each document.
_font_lock = threading.Lock()


def draw_invoice(
    title: str, details: dict[str, str], columns: list[str], lines: list[list[str]], totals: dict[str, str]
) -> bytes:
    """Return an A4 PDF with the title, the labelled details, and a table of the lines and totals."""
    with _font_lock:
        heading = [[label, _make_paragraph(value)] for label, value in details.items()]
        rows = [columns, *lines, *(["", "", "", label, amount] for label, amount in totals.items())]
        rules = [("LINEBELOW", (0, row), (-1, row), 0.5, "#888888") for row in {0, len(lines)}]
        alignments = [("ALIGN", (column, 0), (column, -1), "RIGHT") for column in (1, 3, 4)]
        widths = [WIDTH * share for share in (0.24, 0.28, 0.13, 0.19, 0.16)]
        total = ("FONTSIZE", (0, -1), (-1, -1), 11)
        story = [
            _make_paragraph(title, size=20),
            Spacer(0, 16),
            Table(heading, [WIDTH * 0.2, WIDTH * 0.8], style=TABLE_STYLE, splitInRow=1),
            Spacer(0, 24),
            Table(rows, widths, style=[*TABLE_STYLE, *rules, *alignments, total], repeatRows=1),
        ]
        margins = dict.fromkeys(["leftMargin", "rightMargin", "topMargin", "bottomMargin"], MARGIN)
        output = io.BytesIO()
        SimpleDocTemplate(output, pagesize=A4, title=title, invariant=True, **margins).build(story)
    return output.getvalue()


def _make_paragraph(text: str, size: float = 8.5) -> Paragraph:
    """Return the text as a paragraph, with a fallback font for each character that the main font lacks.

    The text is escaped, because a Paragraph reads markup, and markup can name files.
    """
    _load_main_font()
    # The fallback font that covers most of the text comes first.
    fallbacks = sorted(CJK_FONTS, key=lambda name: -len(text.encode(CJK_FONTS[name], "ignore")))
    runs = (
        f'<font name="{font}">{escape("".join(run))}</font>'
        for font, run in groupby(text, lambda character: _choose_font(character, fallbacks))
    )
    style = ParagraphStyle("text", fontName=FONT, fontSize=size, leading=size * 1.35)
    return Paragraph("".join(runs).replace("\n", "<br/>"), style)


def _choose_font(character: str, fallbacks: list[str]) -> str:
    """Return the name of the main font if it has the character, or else of the first fallback that has."""
    # ReportLab has no documented way to ask whether a font has a character.
    if ord(character) in _load_main_font().face.charToGlyph or character.isspace():
        return FONT
    for name in fallbacks:
        if character.encode(CJK_FONTS[name], "ignore"):
            return _load_cjk_font(name)
    return FONT


@cache
def _load_main_font() -> TTFont:
    """Load and register KIMO_PDF_FONT or a default, once. Raises Unavailable if it cannot be read."""
    try:
        font = TTFont(FONT, str(settings.PDF_FONT or (DEJAVU if DEJAVU.exists() else BUNDLED_FONT)))
    except TTFError:
        raise Unavailable("KIMO_PDF_FONT does not name a TrueType font that can be read.") from None
    pdfmetrics.registerFont(font)
    return font


@cache
def _load_cjk_font(name: str) -> str:
    """Register a font that PDF viewers supply, once, and return its name."""
    pdfmetrics.registerFont(UnicodeCIDFont(name))
    return name
