"""An environment's host and ports."""

from django.conf import settings

from environments.catalog.definition import Port
from environments.control import addresses
from environments.workspaces.models import Environment
from kimo.core.errors import Invalid


def find_port(environment: Environment, name: str | None) -> Port:
    return addresses.find_port(environment.started_template.definition, name)


def url(environment: Environment, port_name: str = "") -> str:
    return addresses.url(environment.host, port_name)


def urls(environment: Environment) -> dict[str, str]:
    return addresses.urls(environment.host, environment.started_template.definition)


def upstream(environment: Environment, port: Port) -> str:
    return f"http://{addresses.join(environment.pod_ip, environment.pod_ports[port.name])}"


def check_host(host: str) -> None:
    if f"{host}.{settings.DOMAIN}" == settings.PUBLIC_URL.hostname:
        raise Invalid.field("host", "This is Kimo's own address.")
    if addresses.SECRET_HOST.fullmatch(host) or addresses.SESSION_HOST.fullmatch(host):
        raise Invalid.field("host", "Hosts of this form are kept for instances and sessions.")
