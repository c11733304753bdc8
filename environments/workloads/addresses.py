"""Where a workload is reached: `<host>.<domain>`, and each further port at `<port>--<host>.<domain>`."""

from django.conf import settings

from environments.catalog.definition import Definition
from kimo.core.db.ids import random_label

PORT_SEPARATOR = "--"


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
