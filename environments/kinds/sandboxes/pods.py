"""The pod of a session, and the helper pods that work on its workspace once that has ended."""

from django.conf import settings
from msgspec.structs import replace

from billing.tiers import get_tier
from environments.catalog.definition import Definition
from environments.catalog.models import Template
from environments.catalog.pods import IDLE_COMMAND, file_server_pod_spec, pod_spec
from environments.guest import bundle
from environments.guest.program import sudo
from environments.kinds.sandboxes.egress import policy as egress_policy
from environments.kinds.sandboxes.models import Session
from environments.runtime import current, storage
from environments.runtime.spec import FILE_SERVER, USER_ID, Limits, Owner, PodRef, PodSpec
from environments.volumes.mounts import add_volumes

# The grace period of a pod with no command of its own, which has only its runs' processes to wait for.
IDLE_GRACE_S = 1
# Where programs written for E2B keep their files. A template's own image may already use this path.
E2B_HOME = "/home/user"


def sandbox_spec(
    template: Template, ref: PodRef, secret_env: dict[str, str] | None, env: dict[str, str] | None = None
) -> PodSpec:
    """Return the pod for a session or a spare of the template. It never restarts: memory is session state."""
    definition, spec = template.definition, pod_spec(template, ref, None, env or {}, secret_env)
    private = tuple(replace(port, public=False) for port in spec.ports)
    # With no port to serve, an image's own command is most often a prompt, which would exit at once.
    command = spec.command if definition.command or definition.ports else IDLE_COMMAND
    probe = spec.probe if definition.command or definition.has_image else None  # A run may open its ports.
    spec = replace(spec, scratch_alias=workspace_alias(definition), restart=False, egress_limit=spec.egress)
    spec = replace(spec, store_path=storage.session_workspace(ref.owner.id).path)
    spec = replace(spec, switches_users=True, is_idle=command == IDLE_COMMAND)
    if not definition.has_image and definition.user is None:
        spec = replace(spec, env={sudo.VARIABLE: "1"} | spec.env)
    grace_s = definition.stop_grace_s or (IDLE_GRACE_S if definition.runs_nothing else spec.grace_s)
    return bundle.add_guest(replace(spec, command=command, ports=private, probe=probe, grace_s=grace_s))


def workspace_alias(definition: Definition) -> str:
    """Return the second path at which a session has its workspace, or "" if there is none."""
    return definition.workspace_alias or ("" if definition.has_image else E2B_HOME)


def session_spec(session: Session) -> PodSpec:
    """Return the session's pod: its template's, with its own variables, files, volume, tier and egress."""
    template = session.template
    secret_env, env = (None, {}) if template.definition.runs_nothing else (session.secret_env, session.env)
    spec = sandbox_spec(template, session.ref, secret_env, env)
    spec = bundle.add_restore_receiver(spec, session.snapshot_id) if session.snapshot_id else spec
    if session.taken_workspace_id:
        folder = storage.session_workspace(session.workspace_id).path
        spec = replace(spec, scratch={}, init_container=None, store_path=folder, needs_chown=True)
    spec = replace(spec, egress=egress_policy.in_force(session), egress_limit=egress_policy.limit_of(session))
    return add_volumes(replace(spec, limits=Limits(*get_tier(session.tier))), session.volumes_by_path)


def file_server_spec(session: Session) -> PodSpec:
    """Return the helper pod that serves the workspace of a session that has ended."""
    ref, mount = PodRef(session.owner, FILE_SERVER), storage.session_workspace(session.workspace_id)
    return storage.as_user(file_server_pod_spec(ref, mount, session.tier), helper_user(session.template))


def removal_spec(template: Template, owner: Owner, workspace_id: str = "") -> PodSpec:
    """Return the helper pod that removes the workspace of a session or a spare."""
    job = current.storage().remove_session_workspace(owner, workspace_id or owner.id)
    return storage.as_user(job, helper_user(template))


def helper_user(template: Template) -> int:
    """Return the user that can read a session's files. With user namespaces, a helper reads any user's."""
    user = template.definition.user
    if user is None or settings.RUNTIME == "local":
        return USER_ID
    return USER_ID if current.cluster_features().had_user_namespaces else user
