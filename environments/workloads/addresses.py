"""Where a workload is reached: `<host>.<domain>`, and each further port at `<port>--<host>.<domain>`."""

import re

from django.conf import settings

from environments.catalog.definition import Definition
from kimo.core.db.ids import random_label
from kimo.core.errors import Invalid

PORT_SEPARATOR = "--"
# Nobody can choose a host of these forms, so nobody can take one over when its workload has ended.
SECRET_HOST = re.compile(r"i-[a-z0-9]{26}")
SESSION_HOST = re.compile(r"ses-[a-z0-9]{20}")
NUMBERED_HOST = re.compile(rf"(\d{{1,5}})-({SESSION_HOST.pattern})")
"""A port of a session, whether or not its template declares it."""


def secret_host() -> str:
    """Hard enough to guess (128 bits) that it needs no login."""
    return f"i-{random_label(26)}"


def domain() -> str:
    """What follows the first label of a workload's address."""
    return settings.DOMAIN + (f":{settings.PUBLIC_URL.port}" if settings.PUBLIC_URL.port else "")


def url(host: str, port_name: str = "") -> str:
    label = f"{port_name}{PORT_SEPARATOR}{host}" if port_name else host
    return f"{settings.PUBLIC_URL.scheme}://{label}.{domain()}"


def urls(host: str, definition: Definition) -> dict[str, str]:
    return {
        port.name: url(host, port.name if index else "") for index, port in enumerate(definition.http_ports)
    }


def check_chosen(host: str) -> None:
    if f"{host}.{settings.DOMAIN}" == settings.PUBLIC_URL.hostname:
        raise Invalid.field("host", "This is Kimo's own address.")
    if any(form.fullmatch(host) for form in (SECRET_HOST, SESSION_HOST, NUMBERED_HOST)):
        raise Invalid.field("host", "Hosts of this form are kept for instances and sessions.")
