"""What `kimo doctor` finds out about one part."""

from typing import NamedTuple


class Check(NamedTuple):
    name: str
    status: str
    detail: str
    mend: str = ""


def passed(name: str, detail: str) -> Check:
    return Check(name, "ok", detail)


def skipped(name: str, detail: str) -> Check:
    return Check(name, "skipped", detail)


def warned(name: str, detail: str, mend: str) -> Check:
    return Check(name, "warning", detail, mend)


def failed(name: str, detail: str, mend: str) -> Check:
    """The detail may be a library's message, of several lines."""
    return Check(name, "failed", " ".join(detail.split()), mend)
