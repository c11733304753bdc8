"""Builds pod specs from templates, in the same way for every kind of workload."""

from contextlib import suppress

from django.conf import settings
from msgspec.structs import replace

from billing.tiers import get_tier
from environments.catalog import grants, image_volumes, isolation, registries, trust
from environments.catalog.definition import Readiness, ServiceDefinition, ServiceReadiness
from environments.catalog.models import BUILT_IMAGE, Template
from environments.guest import bundle
from environments.runtime import current, egress, passwd, storage
from environments.runtime.spec import (
    USER_ID,
    WORKSPACE_FOLDER,
    Limits,
    Mount,
    Owner,
    PodPort,
    PodRef,
    PodSpec,
    Probe,
    ProgramSpec,
)
from kimo.core.errors import Invalid

# The empty quotes keep `pkill -f tail` and `pkill -f sleep` from matching the shell, and ending the pod.
IDLE_COMMAND = ("sh", "-c", "while :; do ta''il -f /dev/null || sle''ep 1; done")
# The default time from SIGTERM to SIGKILL, for an environment and for any other workload.
ENVIRONMENT_GRACE_S, DEFAULT_GRACE_S = 30, 5
# Global npm installs go to the workspace. pip goes there by itself, since it cannot write to the image.
DEFAULT_IMAGE_ENV = {"NPM_CONFIG_PREFIX": f"{WORKSPACE_FOLDER}/.local"}


def pod_spec(
    template: Template,
    ref: PodRef,
    workspace: Mount | None,
    env: dict[str, str],
    secret_env: dict[str, str] | None,
) -> PodSpec:
    """Return the spec of a pod that runs the template. Raises Invalid if the template may not run.

    With no `workspace` to mount, the pod gets a temporary one, with the template's files or snapshot.
    """
    definition, probe = template.definition, None
    main_image = template.main_image
    check_allowed(template)
    if definition.ports:
        readiness = definition.readiness or Readiness()
        port = readiness.port or definition.ports[0].name
        probe = Probe(port, readiness.path, readiness.period_s, definition.unhealthy_threshold)
    spec = PodSpec(
        ref=ref,
        image=_image_name(template, definition.image),
        command=definition.command or (() if definition.has_image else IDLE_COMMAND),
        limits=Limits(*get_tier(definition.tier)),
        env=({} if definition.has_image else DEFAULT_IMAGE_ENV) | definition.env | env,
        secret_env=secret_env,
        ports=tuple(
            PodPort(port.name, port.port, public=port.protocol == "tcp") for port in definition.ports
        ),
        probe=probe,
        mounts=(workspace,) if workspace else (),
        scratch=None if workspace else definition.files,
        has_template_files=bool(definition.files or definition.archive or definition.setup),
        services=tuple(_service_spec(service, template) for service in definition.services),
        image_volumes=storage.image_volumes(ref.owner.id) if workspace else "",
        volume_folders=image_volumes.known_folders(template) if workspace else {},
        user=_choose_user(definition.user, has_image=definition.has_image),
        capabilities=definition.capabilities,
        egress=allowed_egress(template),
        private_names=settings.EGRESS_PRIVATE_NAMES,
        registry_login=registries.pull_login(template),
        always_pulled=registries.always_pulled(template),
        image_sources=registries.image_sources(template),
        is_built=bool(definition.containerfile),
        image_passwd=_image_passwd(template),
        image_account=main_image.account if main_image else None,
        grace_s=definition.stop_grace_s or (ENVIRONMENT_GRACE_S if workspace else DEFAULT_GRACE_S),
    )
    needs_restore = template.starting_snapshot_id and not workspace
    return bundle.add_restore_receiver(spec, template.starting_snapshot_id) if needs_restore else spec


def allowed_egress(template: Template) -> egress.Egress:
    """Return what the template's pods may reach. Only a version of staff's opens a private CIDR."""
    given = template.definition.egress
    return given if template.by_staff else egress.without_private(given)


def check_allowed(template: Template) -> None:
    """Raise Invalid if the operator does not allow the template's user, capabilities, egress or images.

    Call this before each start, since the operator may have withdrawn a grant or a key.
    """
    isolation.check_organization(template.organization_id)
    grants.check_privileges(template.definition.user, template.definition.capabilities)
    grants.check_host_names(template.definition.egress)
    trust.check_images(template)


def seed_pod_spec(template: Template, owner: Owner, snapshot_id: str = "") -> PodSpec:
    """Return the spec of the helper pod that seeds a workspace, from the snapshot or else the template."""
    if snapshot_id := snapshot_id or template.starting_snapshot_id:
        return bundle.add_restore_receiver(
            current.storage().finish_seed(owner), snapshot_id, storage.FIRST_DRAFT
        )
    return current.storage().seed(owner, template.definition.files)


def file_server_pod_spec(ref: PodRef, workspace: Mount, tier: int) -> PodSpec:
    """Return the spec of a helper pod that serves the workspace's files, with the tier's disk limit."""
    limits = storage.HELPER_LIMITS
    with suppress(Invalid):  # The operator has removed the tier.
        limits = replace(limits, disk_mib=get_tier(tier).disk_mib)
    return bundle.helper_pod_spec(ref, workspace, limits=limits)


def _image_name(template: Template, given: str | None) -> str:
    """Return the pinned name of the `given` image, or else `given`. None means the built or default image."""
    image = template.images.get(given or BUILT_IMAGE)
    return image.pinned if image else given or settings.DEFAULT_IMAGE


def _image_passwd(template: Template) -> str:
    """Return the /etc/passwd of the template's main image, or "" if it is not known."""
    if not template.definition.has_image:
        return passwd.DEFAULT_PASSWD
    return template.main_image.passwd if template.main_image else ""


def _service_spec(service: ServiceDefinition, template: Template) -> ProgramSpec:
    """Return the runtime's spec for one of the template's services, with a probe if it has a port."""
    definition, probe = template.definition, None
    readiness = service.readiness or ServiceReadiness()
    if service.port or service.readiness:
        port = readiness.port or service.name
        probe = Probe(port, readiness.path, readiness.period_s, definition.unhealthy_threshold)
    return ProgramSpec(
        name=service.name,
        image=_image_name(template, service.image or definition.image),
        command=service.command,
        env=service.env | ({"PORT": str(readiness.port)} if readiness.port else {}),
        port=service.port,
        probe=probe,
        user=_choose_user(definition.user, has_image=bool(service.image or definition.has_image)),
    )


def _choose_user(given: int | None, *, has_image: bool) -> int | None:
    """Return the user id that a command runs as, or None to leave that to the template's own image."""
    return USER_ID if given is None and not has_image else given


def runtime_notice(template: Template) -> str | None:
    """Return a notice of what the runtime cannot do of the template's definition, or None if it does all."""
    found, definition = current.cached_isolation(), template.definition
    if found.problem:
        return f"Isolation: {found.summary}"
    notices = []
    if definition.has_image and found.single_user_hint:
        notices.append(f"{found.single_user_hint}.")
    rules = egress.parse(definition.egress)
    if (rules.is_open or rules.networks) and found.egress_problem:  # Host names need no pasta.
        notices.append(f"It has no way out to the network, because {found.egress_problem}.")
    return " ".join(notices) or None
