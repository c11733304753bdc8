"""Where a workload is reached: `<host>.<domain>`, and each further port at `<port>--<host>.<domain>`."""

from django.conf import settings

from environments.catalog.definition import Definition
from kimo.core.db.ids import random_label

PORT_SEPARATOR = "--"


def secret_host() -> str:
    """Return a random host that is hard enough to guess (128 bits) to need no login."""
    return f"i-{random_label(26)}"


def domain() -> str:
    """Return what follows the first label of a workload's address, with the port if there is one."""
    return settings.DOMAIN + (f":{settings.PUBLIC_URL.port}" if settings.PUBLIC_URL.port else "")


def url(host: str, port_name: str = "") -> str:
    """Return the URL of a workload's named port, or with no name, of its first."""
    label = f"{port_name}{PORT_SEPARATOR}{host}" if port_name else host
    return f"{settings.PUBLIC_URL.scheme}://{label}.{domain()}"


def urls(host: str, definition: Definition) -> dict[str, str]:
    """Return the URL of each of the definition's HTTP ports at this host, by the port's name."""
    return {
        port.name: url(host, port.name if index else "") for index, port in enumerate(definition.http_ports)
    }
