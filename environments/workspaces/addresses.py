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
    reserved = (addresses.SECRET_HOST, addresses.SESSION_HOST, addresses.NUMBERED_HOST)
    if any(form.fullmatch(host) for form in reserved):
        raise Invalid.field("host", "Hosts of this form are kept for instances and sessions.")
