"""From a template to a pod, in the same way for every kind of workload."""

from django.conf import settings

from billing.tiers import get_tier
from environments.catalog import grants, registries, trust
from environments.catalog.definition import Readiness
from environments.catalog.definition import Service as ServiceDefinition
from environments.catalog.models import BUILT, Template
from environments.guest import bundle
from environments.runtime import current, passwd, storage
from environments.runtime.spec import (
    USER_ID,
    WORKSPACE_FOLDER,
    Limits,
    Mount,
    Owner,
    PodRef,
    PodSpec,
    Port,
    Probe,
    Service,
)

# The empty quotes keep `pkill -f tail` and `pkill -f sleep` from matching the shell, and ending the pod.
IDLE = ("sh", "-c", "while :; do ta''il -f /dev/null || sle''ep 1; done")
# The default grace of an environment, and of any other workload.
LASTING_GRACE_S, GRACE_S = 30, 5
# pip installs there by itself, since it cannot write to the image.
DEFAULT_IMAGE_ENV = {"NPM_CONFIG_PREFIX": f"{WORKSPACE_FOLDER}/.local"}


def pod_spec(
    template: Template,
    ref: PodRef,
    workspace: Mount | None,
    env: dict[str, str],
    secret_env: dict[str, str] | None,
) -> PodSpec:
    """With no `workspace`, it gets one that lasts as long as the pod."""
    definition, probe = template.definition, None
    check_allowed(template)
    if definition.ports:
        readiness = definition.readiness or Readiness()
        port = readiness.port or definition.ports[0].name
        probe = Probe(port, readiness.path, readiness.period_s, definition.unhealthy_threshold)
    image = _image(template, definition.image)
    spec = PodSpec(
        ref=ref,
        image=image,
        command=definition.command or (() if definition.has_image else IDLE),
        limits=Limits(*get_tier(definition.tier)),
        env=({} if definition.has_image else DEFAULT_IMAGE_ENV) | definition.env | env,
        secret_env=secret_env,
        ports=tuple(Port(port.name, port.port, public=port.protocol == "tcp") for port in definition.ports),
        probe=probe,
        mounts=(workspace,) if workspace else (),
        scratch=None if workspace else definition.files,
        has_template_files=bool(definition.files or definition.archive or definition.setup),
        services=tuple(_service(service, template) for service in definition.services),
        image_volumes=storage.image_volumes(ref.owner.id) if workspace else "",
        user=_user(definition.user, has_image=definition.has_image),
        capabilities=definition.capabilities,
        egress=definition.egress,
        registry_login=registries.pull_login(template),
        image_sources=registries.sources(template),
        is_built=bool(definition.containerfile),
        image_passwd=_passwd(template),
        grace_s=definition.stop_grace_s or (LASTING_GRACE_S if workspace else GRACE_S),
    )
    has_start = template.starting_snapshot_id and not workspace
    return bundle.begin_as(spec, template.starting_snapshot_id) if has_start else spec


def check_allowed(template: Template) -> None:
    """Before each use, since the operator may have taken back a grant or a key."""
    grants.check(template.definition.user, template.definition.capabilities)
    trust.check(template)


def seed_job(template: Template, owner: Owner, snapshot_id: str = "") -> PodSpec:
    """Return the helper pod that makes an environment's workspace, from the snapshot or else the template."""
    if snapshot_id := snapshot_id or template.starting_snapshot_id:
        return bundle.begin_as(current.storage().finish_seed(owner), snapshot_id, storage.FIRST_DRAFT)
    return current.storage().seed(owner, template.definition.files)


def _image(template: Template, given: str | None) -> str:
    """By its digest, if that is known."""
    image = template.images.get(given or BUILT)
    return image.pinned if image else given or settings.DEFAULT_IMAGE


def _passwd(template: Template) -> str:
    """Return the /etc/passwd of the template's main image, or nothing if it is not known."""
    if not template.definition.has_image:
        return passwd.USUAL_USERS
    image = template.images.get(template.definition.image or BUILT)
    return image.passwd if image else ""


def _service(service: ServiceDefinition, template: Template) -> Service:
    definition, probe, readiness = template.definition, None, service.readiness
    if service.port or readiness:
        fixed = readiness and readiness.port
        path, period_s = (readiness.path, readiness.period_s) if readiness else (None, 1)
        probe = Probe(fixed or service.name, path, period_s, definition.unhealthy_threshold)
    return Service(
        name=service.name,
        image=_image(template, service.image or definition.image),
        command=service.command,
        env=service.env | ({"PORT": str(readiness.port)} if readiness and readiness.port else {}),
        port=service.port,
        probe=probe,
        user=_user(definition.user, has_image=bool(service.image or definition.has_image)),
    )


def _user(given: int | None, *, has_image: bool) -> int | None:
    """Return the user of a command. None leaves the choice to an image that the template names."""
    return USER_ID if given is None and not has_image else given


def runtime_notice(template: Template) -> str | None:
    """Return where the runtime departs from the template's definition, if it does."""
    found, definition = current.known_isolation(), template.definition
    if found.problem:
        return f"Isolation: {found.summary}"
    lacks = [
        definition.has_image and found.one_user,
        definition.egress
        and found.no_egress
        and f"It has no way out to the network, because {found.no_egress}",
    ]
    return " ".join(f"{each}." for each in lacks if each) or None
