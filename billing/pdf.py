"""Lays an invoice out on paper."""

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
WIDER_FONT, OWN_FONT = Path("/usr/share/fonts/truetype/dejavu/DejaVuSans.ttf"), "Vera.ttf"
# Readers of PDF bring these along. Each has what its encoding has.
# The one that has most of a text leads.
READERS_FONTS = {"HeiseiKakuGo-W5": "shift_jis", "STSong-Light": "gbk", "HYGothic-Medium": "euc_kr"}
MARGIN = 50
WIDTH = A4[0] - 2 * MARGIN - 12
PLAIN = [("FONT", (0, 0), (-1, -1), FONT, 8.5), ("VALIGN", (0, 0), (-1, -1), "TOP")]

# A font is shared, and keeps count of each document's letters.
_drawing = threading.Lock()


def draw(
    title: str,
    parties: dict[str, str],
    facts: dict[str, str],
    columns: list[str],
    lines: list[list[str]],
    sums: dict[str, str],
) -> bytes:
    with _drawing:
        heading = [[label, _text(value)] for label, value in (parties | facts).items()]
        rows = [columns, *lines, *(["", "", "", label, amount] for label, amount in sums.items())]
        rules = [("LINEBELOW", (0, row), (-1, row), 0.5, "#888888") for row in {0, len(lines)}]
        figures = [("ALIGN", (column, 0), (column, -1), "RIGHT") for column in (1, 3, 4)]
        widths = [WIDTH * share for share in (0.24, 0.28, 0.13, 0.19, 0.16)]
        total = ("FONTSIZE", (0, -1), (-1, -1), 11)
        story = [
            _text(title, size=20),
            Spacer(0, 16),
            Table(heading, [WIDTH * 0.2, WIDTH * 0.8], style=PLAIN, splitInRow=1),
            Spacer(0, 24),
            Table(rows, widths, style=[*PLAIN, *rules, *figures, total], repeatRows=1),
        ]
        margins = dict.fromkeys(["leftMargin", "rightMargin", "topMargin", "bottomMargin"], MARGIN)
        SimpleDocTemplate(paper := io.BytesIO(), pagesize=A4, title=title, invariant=True, **margins).build(
            story
        )
    return paper.getvalue()


def _text(text: str, size: float = 8.5) -> Paragraph:
    """A Paragraph reads markup, which can name files. So the text is escaped."""
    _font()
    others = sorted(READERS_FONTS, key=lambda name: -len(text.encode(READERS_FONTS[name], "ignore")))
    runs = (
        f'<font name="{font}">{escape("".join(run))}</font>'
        for font, run in groupby(text, lambda character: _font_for(character, others))
    )
    style = ParagraphStyle("text", fontName=FONT, fontSize=size, leading=size * 1.35)
    return Paragraph("".join(runs).replace("\n", "<br/>"), style)


def _font_for(character: str, others: list[str]) -> str:
    if ord(character) in _font().face.charToGlyph or character.isspace():
        return FONT
    return next(
        (_readers_font(name) for name in others if character.encode(READERS_FONTS[name], "ignore")), FONT
    )


@cache
def _font() -> TTFont:
    try:
        font = TTFont(FONT, str(settings.PDF_FONT or (WIDER_FONT if WIDER_FONT.exists() else OWN_FONT)))
    except TTFError:
        raise Unavailable("KIMO_PDF_FONT does not name a TrueType font that can be read.") from None
    pdfmetrics.registerFont(font)
    return font


@cache
def _readers_font(name: str) -> str:
    pdfmetrics.registerFont(UnicodeCIDFont(name))
    return name
