"""Parses every body as JSON whatever its Content-Type, since curl labels JSON as a form by default."""

import json
from collections.abc import Sequence
from typing import IO, Any

from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.parsers import BaseParser
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request

from kimo.core.errors import Invalid

MAX_DEPTH = 16
TOO_DEEP = f"The body is nested more than {MAX_DEPTH} levels deep."


class JSONParser(BaseParser):
    media_type = "application/json"

    def parse(self, stream: IO[bytes], media_type: str | None = None, parser_context: Any = None) -> Any:
        # Not from the stream, which can be read only once: after TryAgainSoon, the view is called again.
        return parse_object(parser_context["request"].body)


def parse_object(raw: bytes) -> dict[str, Any]:
    """Return the JSON object in `raw`. Raises Invalid if it is anything else, or cannot be stored."""
    try:
        # Given bytes, json finds the encoding itself and skips a BOM.
        body = json.loads(raw, parse_constant=_reject_constant) if raw.strip() else {}
    except RecursionError:
        raise Invalid(TOO_DEEP) from None
    except ValueError as error:
        raise Invalid(f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise Invalid("The body must be a JSON object.")
    _check_value(body, MAX_DEPTH)
    return body


class JSONOnlyNegotiation(DefaultContentNegotiation):
    """Content negotiation that ignores the request's headers, and picks the first parser and renderer."""

    def select_parser(self, request: Request, parsers: Any) -> BaseParser:
        return parsers[0]

    def select_renderer(
        self, request: Request, renderers: Any, format_suffix: str | None = None
    ) -> tuple[BaseRenderer, str]:
        return renderers[0], renderers[0].media_type


def check_text(texts: Sequence[str]) -> None:
    """Raise Invalid if a text holds a NUL or a lone surrogate, neither of which PostgreSQL can store."""
    for text in texts:
        if "\0" in text:
            raise Invalid("Text cannot hold a NUL character.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise Invalid("Text cannot hold half of a surrogate pair.") from None


def _check_value(value: Any, levels_left: int) -> None:
    """Raise Invalid if the JSON value is nested too deeply, or holds text that PostgreSQL cannot store."""
    if isinstance(value, str):
        check_text([value])
    elif isinstance(value, dict | list):
        if not levels_left:
            raise Invalid(TOO_DEEP)
        for inner in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_value(inner, levels_left - 1)


def _reject_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")
