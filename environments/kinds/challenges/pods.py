"""The pod of a challenge."""

import re

from django.conf import settings
from msgspec.structs import replace

from environments.catalog.models import Template
from environments.catalog.pods import pod_spec
from environments.guest import bundle
from environments.kinds.challenges import flags
from environments.kinds.challenges.models import Instance
from environments.runtime.spec import PodRef, PodSpec, SecretFile
from kimo.core.errors import Invalid

FILE_VARIABLE = "FLAG_FILE"


def challenge_spec(template: Template, ref: PodRef, secret_env: dict[str, str] | None) -> PodSpec:
    """Return a challenge's pod spec. The flag in `secret_env` also goes in the template's `flag_file`."""
    assert secret_env
    check_tcp_ports(template)
    spec = bundle.allow_guest_on_request(pod_spec(template, ref, None, {}, secret_env))
    if (path := template.definition.flag_file) is None:
        return spec
    content = secret_env[flags.VARIABLE] + "\n"
    if path.startswith("/"):
        return replace(spec, secret_file=SecretFile(FILE_VARIABLE, path, content))
    # A relative path is not mounted, because the challenge could replace a parent folder with a symlink.
    return replace(spec, scratch={**(spec.scratch or {}), path: content}, paths={FILE_VARIABLE: path})


def instance_spec(instance: Instance) -> PodSpec:
    """Return the instance's pod, with its flag and the public ports that it already has."""
    spec = challenge_spec(instance.template, instance.ref, {flags.VARIABLE: instance.flag})
    ports = tuple(replace(port, node_port=instance.public_ports.get(port.name)) for port in spec.ports)
    return replace(spec, ports=ports)


def check_tcp_ports(template: Template) -> None:
    """Raise Invalid if the template has a TCP port to which a browser might send the console's cookies.

    Over HTTP a cookie goes to every port of its host. The local runtime filters it out, and a node cannot.
    """
    if (
        settings.RUNTIME == "local"
        or settings.PUBLIC_URL.scheme == "https"
        or not template.definition.tcp_ports
    ):
        return
    if not _is_loopback(settings.PUBLIC_URL.hostname) or _is_loopback(settings.TCP_HOST):
        problem = (
            "Over HTTP, its TCP ports could be sent the console's cookies. It needs an https KIMO_PUBLIC_URL."
        )
        raise Invalid.field("template", problem)


def _is_loopback(host: str | None) -> bool:
    return bool(re.fullmatch(r"(.+\.)?localhost|127(\.\d+){3}|::1", host or ""))
