"""The pod of an environment."""

from environments.catalog.models import Template
from environments.catalog.pods import pod_spec
from environments.guest import kit
from environments.runtime.spec import PodRef, PodSpec
from environments.runtime.storage import FIRST_REVISION, workspace
from environments.workspaces.models import Environment


def spare_spec(template: Template, ref: PodRef, secret_env: dict[str, str] | None) -> PodSpec:
    return kit.equip(pod_spec(template, ref, workspace(ref.owner.id, FIRST_REVISION), {}, secret_env))


def environment_spec(environment: Environment) -> PodSpec:
    mount = workspace(environment.pk, environment.revision)
    template, secret_env = environment.started_template, environment.secret_env
    return kit.equip(pod_spec(template, environment.ref, mount, environment.env, secret_env))
