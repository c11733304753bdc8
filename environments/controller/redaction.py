"""Masks secrets in a pod's log. Each line of a secret is masked by itself, as a log is read by lines."""

from collections.abc import Iterable

MASK = "[secret]"
MIN_SECRET_LENGTH = 4
# An overlap this long is searched for, and shorter ones are each tried, so that a long secret stays cheap.
SEARCHED_LENGTH = 64


def redact(text: str, secrets: Iterable[str]) -> str:
    """Return the text, which must consist of whole lines, with the secrets masked."""
    for secret in _split_into_lines(secrets):
        text = text.replace(secret, MASK)
    return text


def redact_excerpt(text: str, secrets: Iterable[str]) -> str:
    """Return the text with the secrets masked, including one that was cut at the text's start or end."""
    lines = _split_into_lines(secrets)
    inner = text.strip("\ufffd")  # A cut may also have split a character.
    backwards = inner[::-1]
    start = max((_count_overlap(line, inner) for line in lines), default=0)
    end = max((_count_overlap(line[::-1], backwards) for line in lines), default=0)
    if start >= len(inner) > 0:
        return MASK
    if start or end:
        text = (MASK if start else "") + inner[start : max(len(inner) - end, 0)] + (MASK if end else "")
    return redact(text, lines)


def _split_into_lines(secrets: Iterable[str]) -> list[str]:
    """Return the secrets' lines that are long enough to mask, the longest first."""
    lines = {line.strip() for secret in secrets for line in secret.splitlines()}
    return sorted((line for line in lines if len(line) >= MIN_SECRET_LENGTH), key=len, reverse=True)


def _count_overlap(secret: str, text: str) -> int:
    """Return how many characters at the start of the text are the end of the secret, or 0 for too few."""
    head = text[:SEARCHED_LENGTH]
    if len(head) == SEARCHED_LENGTH and head in secret:
        rest = secret[secret.index(head) :]
        if text.startswith(rest[: len(text)]):
            return len(rest)
    lengths = range(len(head), MIN_SECRET_LENGTH - 1, -1)
    return next((length for length in lengths if secret.endswith(head[:length])), 0)
