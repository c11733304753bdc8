"""Which kind of workload a host belongs to. Nobody can choose a host of a form that a kind generates."""

import re
from typing import Any

from django.conf import settings

from environments.workloads.kinds import Kind, registry
from kimo.core.errors import Invalid

NUMBERED = re.compile(r"\d{1,5}-(.+)")
# The E2B SDK expects commands and files at the first of these ports, and a code interpreter at the second.
SERVICE_PORTS = ("49983", "49999")


def find_generating_kind(host: str) -> Kind[Any] | None:
    """Return the kind that generates hosts of this form, or None if it is one that users choose."""
    patterns = ((kind, kind.routing.host_pattern) for kind in registry.values())
    return next((kind for kind, pattern in patterns if pattern and pattern.fullmatch(host)), None)


def strip_port_number(label: str) -> str | None:
    """Return the host in a label of the form `<number>-<host>`, if its kind serves ports by number."""
    numbered = NUMBERED.fullmatch(label)
    kind = find_generating_kind(numbered[1]) if numbered else None
    return numbered[1] if numbered and kind and kind.routing.serves_any_port else None


def strip_service_port(label: str) -> str | None:
    """Return what `strip_port_number` does if Kimo answers for that port itself, and otherwise None."""
    return strip_port_number(label) if label.partition("-")[0] in SERVICE_PORTS else None


def check_chosen(host: str) -> None:
    """Raise Invalid unless a user may choose this host."""
    if f"{host}.{settings.DOMAIN}" == settings.PUBLIC_URL.hostname:
        raise Invalid.field("host", "This is Kimo's own address.")
    if find_generating_kind(host) or strip_port_number(host):
        raise Invalid.field("host", "Hosts of this form are kept for instances and sessions.")
