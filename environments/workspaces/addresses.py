"""Where an environment is reached: `<host>.<domain>`, and each further port at `<port>--<host>.<domain>`."""

from django.conf import settings

from environments.catalog.definition import Port
from environments.workspaces.models import Environment
from kimo.core.errors import Invalid

PORT_SEPARATOR = "--"


def find_port(environment: Environment, name: str | None) -> Port:
    for port in environment.started_template.definition.http_ports:
        if name in (None, port.name):
            return port
    raise Invalid.field("port", f"Its template has no HTTP port{f' named {name!r}' if name else ''}.")


def url(environment: Environment, port_name: str = "") -> str:
    label = f"{port_name}{PORT_SEPARATOR}{environment.host}" if port_name else environment.host
    public = settings.PUBLIC_URL
    return f"{public.scheme}://{label}.{settings.DOMAIN}" + (f":{public.port}" if public.port else "")


def urls(environment: Environment) -> dict[str, str]:
    ports = environment.started_template.definition.http_ports
    return {port.name: url(environment, port.name if index else "") for index, port in enumerate(ports)}


def upstream(environment: Environment, port: Port) -> str:
    ip = f"[{environment.pod_ip}]" if ":" in environment.pod_ip else environment.pod_ip
    return f"http://{ip}:{environment.pod_ports[port.name]}"


def check_host(host: str) -> None:
    if f"{host}.{settings.DOMAIN}" == settings.PUBLIC_URL.hostname:
        raise Invalid.field("host", "This is Kimo's own address.")
