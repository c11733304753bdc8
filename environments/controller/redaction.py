"""Masks secrets in a pod's log."""

from collections.abc import Iterable

from environments.runtime.log_lines import MAX_LOG_LINE_BYTES

MIN_SECRET_LENGTH = 4


def redact(text: str, secrets: Iterable[str]) -> str:
    """Return the text with each line of each secret masked. It must begin at the start of a line.

    A runtime may have cut a line over MAX_LOG_LINE_BYTES within a secret, so such a line loses its end too.
    """
    parts = {line.strip() for secret in secrets for line in secret.splitlines()}
    masked, longest = text, max(map(len, parts), default=0)
    for part in sorted(parts, key=len, reverse=True):
        if len(part) >= MIN_SECRET_LENGTH:
            masked = masked.replace(part, "[secret]")
    return "\n".join(
        f"{line[: -1 - longest]} [line cut]" if len(original.encode()) > MAX_LOG_LINE_BYTES else line
        for original, line in zip(text.split("\n"), masked.split("\n"), strict=True)
    )
