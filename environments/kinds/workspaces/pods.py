"""The pod of an environment, and the helper pods that serve and update its files."""

from msgspec.structs import replace

from environments.catalog.models import Template
from environments.catalog.pods import file_server_pod_spec, pod_spec
from environments.guest import bundle
from environments.kinds.workspaces.models import Environment, Update
from environments.runtime import current
from environments.runtime.spec import FILE_SERVER, UPDATER, Owner, PodRef, PodSpec
from environments.runtime.storage import FIRST_REVISION, HELPER_LIMITS, revisions, workspace

# The updater keeps the path of every file in memory.
UPDATER_LIMITS = replace(HELPER_LIMITS, memory_mib=512)


def spare_spec(template: Template, ref: PodRef, secret_env: dict[str, str] | None) -> PodSpec:
    """Return the pod of a warm pool's spare, on the first revision of its workspace and with a guest."""
    return bundle.add_guest(pod_spec(template, ref, workspace(ref.owner.id, FIRST_REVISION), {}, secret_env))


def environment_spec(environment: Environment) -> PodSpec:
    """Return the app's pod, with a guest. Raises SecretUnreadable if the secrets cannot be decrypted."""
    mount = workspace(environment.pk, environment.revision)
    template, secret_env = environment.started_template, environment.secret_env
    spec = pod_spec(template, environment.ref, mount, environment.env, secret_env)
    return bundle.add_guest(replace(spec, needs_chown=environment.has_had_other_user))


def file_server_spec(environment: Environment) -> PodSpec:
    """Return the helper pod that takes file calls and captures for the revision in use."""
    ref = PodRef(environment.owner, FILE_SERVER, environment.revision)
    mount = workspace(environment.pk, environment.revision)
    return file_server_pod_spec(ref, mount, environment.definition.tier)


def updater_spec(environment: Environment, update: Update) -> PodSpec:
    """Return the helper pod that makes the update's revision. It can capture the one in use, too."""
    ref = PodRef(environment.owner, UPDATER, update.revision)
    in_use = workspace(environment.pk, environment.revision)
    return bundle.helper_pod_spec(ref, in_use, revisions(environment.owner), limits=UPDATER_LIMITS)


def removal_spec(template: Template, owner: Owner) -> PodSpec:
    """Return the helper pod that removes a spare's workspace."""
    return current.storage().remove(owner)
