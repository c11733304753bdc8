"""Masks secrets in a pod's log. Each line of a secret is masked by itself, as a log is read by lines."""

import heapq
import re
from collections.abc import Iterable

MASK = "[secret]"
MIN_SECRET_LENGTH = 4
# An overlap this long is searched for, and shorter ones are each tried, so that a long secret stays cheap.
SEARCHED_LENGTH = 64


def redact(text: str, secrets: Iterable[str]) -> str:
    """Return the text, which must consist of whole lines, with the secrets masked."""
    return _mask(text, _split_into_lines(secrets), [])


def redact_excerpt(text: str, secrets: Iterable[str]) -> str:
    """Return the text with the secrets masked, including one that was cut at the text's start or end."""
    lines = _split_into_lines(secrets)
    forwards, backwards = text.lstrip("\ufffd"), text.rstrip("\ufffd")[::-1]  # A cut may split a character.
    cut_spans = []
    if start := max((_count_overlap(line, forwards) for line in lines), default=0):
        cut_spans.append((0, len(text) - len(forwards) + start))
    if end := max((_count_overlap(line[::-1], backwards) for line in lines), default=0):
        cut_spans.append((max(len(backwards) - end, 0), len(text)))
    return _mask(text, lines, cut_spans)


def _mask(text: str, secrets: set[str], spans: list[tuple[int, int]]) -> str:
    """Return the text with the secrets and the ordered spans masked. Those that overlap share one mask."""
    found = (map(re.Match.span, re.finditer(re.escape(each), text)) for each in secrets if each in text)
    pieces, masked_until = [], 0
    for start, end in heapq.merge(spans, *found):
        if start >= masked_until:
            pieces += [text[masked_until:start], MASK]
        masked_until = max(masked_until, end)
    return "".join(pieces) + text[masked_until:]


def _split_into_lines(secrets: Iterable[str]) -> set[str]:
    """Return the secrets' lines that are long enough to mask."""
    lines = {line.strip() for secret in secrets for line in secret.splitlines()}
    return {line for line in lines if len(line) >= MIN_SECRET_LENGTH}


def _count_overlap(secret: str, text: str) -> int:
    """Return how many characters at the start of the text are the end of the secret, or 0 for too few."""
    head = text[:SEARCHED_LENGTH]
    if len(head) == SEARCHED_LENGTH and head in secret:
        rest = secret[secret.index(head) :]
        if text.startswith(rest[: len(text)]):
            return len(rest)
    lengths = range(len(head), MIN_SECRET_LENGTH - 1, -1)
    return next((length for length in lengths if secret.endswith(head[:length])), 0)
