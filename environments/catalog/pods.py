"""From a template to a pod, in the same way for every kind of workload."""

from django.conf import settings

from billing.tiers import get_tier
from environments.catalog import grants
from environments.catalog.definition import Definition, Readiness
from environments.catalog.definition import Service as ServiceDefinition
from environments.catalog.models import Template
from environments.runtime.spec import Limits, Mount, PodRef, PodSpec, Port, Probe, RegistryLogin, Service
from kimo.core import crypto

# The empty quotes keep `pkill -f tail` and `pkill -f sleep` from matching the shell, and ending the pod.
IDLE = ("sh", "-c", "while :; do ta''il -f /dev/null || sle''ep 1; done")


def pod_spec(
    template: Template,
    ref: PodRef,
    workspace: Mount | None,
    env: dict[str, str],
    secret_env: dict[str, str] | None,
) -> PodSpec:
    """With no `workspace`, it gets one that lasts as long as the pod."""
    definition, probe, login = template.definition, None, None
    grants.check(definition.user, definition.capabilities)  # The operator may have taken one back.
    if definition.ports:
        readiness = definition.readiness or Readiness()
        port = readiness.port or definition.ports[0].name
        probe = Probe(port, readiness.path, readiness.period_s, definition.unhealthy_threshold)
    if template.sealed_registry_auth:
        login = RegistryLogin(**crypto.unseal(template.sealed_registry_auth, template.organization_id))
    return PodSpec(
        ref=ref,
        image=definition.image or settings.DEFAULT_IMAGE,
        command=definition.command or (() if definition.image else IDLE),
        limits=Limits(*get_tier(definition.tier)),
        env=definition.env | env,
        secret_env=secret_env,
        ports=tuple(Port(port.name, port.port, public=port.protocol == "tcp") for port in definition.ports),
        probe=probe,
        mounts=(workspace,) if workspace else (),
        scratch=None if workspace else definition.files,
        services=tuple(_service(service, definition) for service in definition.services),
        user=definition.user,
        capabilities=definition.capabilities,
        egress=definition.egress,
        registry_login=login,
    )


def _service(service: ServiceDefinition, definition: Definition) -> Service:
    probe, readiness = None, service.readiness
    if service.port or readiness:
        fixed = readiness and readiness.port
        path, period_s = (readiness.path, readiness.period_s) if readiness else (None, 1)
        probe = Probe(fixed or service.name, path, period_s, definition.unhealthy_threshold)
    return Service(
        name=service.name,
        image=service.image or definition.image or settings.DEFAULT_IMAGE,
        command=service.command,
        env=service.env | ({"PORT": str(readiness.port)} if readiness and readiness.port else {}),
        port=service.port,
        probe=probe,
    )


def runtime_notice() -> str | None:
    if settings.RUNTIME != "local":
        return None
    return (
        "The local runtime pulls no image: it runs the command with this machine's own programs, "
        "on ports that it chooses, and on this machine's network."
    )
