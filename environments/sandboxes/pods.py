"""The pod of a session."""

from msgspec.structs import replace

from billing.tiers import get_tier
from environments.catalog.models import Template
from environments.catalog.pods import IDLE, pod_spec
from environments.guest import kit
from environments.runtime.spec import Limits, PodRef, PodSpec
from environments.runtime.storage import volume
from environments.sandboxes.models import Session

GRACE_S = 1
# Where programs written for E2B keep their files. An image of the template's own may have its own there.
E2B_HOME = "/home/user"


def sandbox_spec(
    template: Template, ref: PodRef, secret_env: dict[str, str] | None, env: dict[str, str] | None = None
) -> PodSpec:
    """Nothing in it is restarted: its memory is part of the session."""
    definition, spec = template.definition, pod_spec(template, ref, None, env or {}, secret_env)
    private = tuple(replace(port, public=False) for port in spec.ports)
    # With no port to serve, an image's own command is most often a prompt, which would exit at once.
    command = spec.command if definition.command or definition.ports else IDLE
    probe = spec.probe if definition.command or definition.has_image else None  # A run may open its ports.
    spec = replace(spec, scratch_alias="" if definition.has_image else E2B_HOME)
    return kit.equip(
        replace(spec, command=command, ports=private, probe=probe, restart=False, grace_s=GRACE_S)
    )


def session_spec(session: Session) -> PodSpec:
    template = session.template
    secret_env, env = (None, {}) if template.definition.runs_nothing else (session.secret_env, session.env)
    spec = sandbox_spec(template, session.ref, secret_env, env)
    spec = kit.begin_as(spec, session.snapshot_id) if session.snapshot_id else spec
    mounts = (
        (*spec.mounts, volume(session.volume.pk, session.volume.size_gib)) if session.volume else spec.mounts
    )
    spec = replace(spec, egress=False) if session.offline else spec
    # A call to make it can arrive after the session has ended, when the volume may be another's.
    return replace(spec, limits=Limits(*get_tier(session.tier)), mounts=mounts, gated=bool(session.volume_id))
