"""The result of one check by `kimo doctor`."""

from typing import NamedTuple


class Check(NamedTuple):
    name: str
    status: str
    detail: str
    mend: str = ""
    """How to fix the problem. This name is a key in the JSON of /readyz and `kimo doctor`."""


def passed(name: str, detail: str) -> Check:
    return Check(name, "ok", detail)


def skipped(name: str, detail: str) -> Check:
    return Check(name, "skipped", detail)


def warned(name: str, detail: str, fix: str) -> Check:
    return Check(name, "warning", detail, fix)


def failed(name: str, detail: str, fix: str) -> Check:
    """Return a failed check. The detail, which may be a library's message, is put on one line."""
    return Check(name, "failed", " ".join(detail.split()), fix)
