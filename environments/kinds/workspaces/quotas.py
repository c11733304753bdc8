"""What an environment counts as in a quota."""

from django.db.models import Case, Sum, TextField, Value, When
from django.db.models.functions import Concat, Greatest

from environments.kinds.workspaces.models import LIVE, Environment, Update
from environments.workloads import sizes
from projects import quotas

# A running environment moves to another template with no check, so it counts as the largest that is chosen.
_coming = Case(When(last_update__state=Update.State.COPYING, then="last_update__template"))
SIZE = Concat("template", Value(" "), "started_template", Value(" "), _coming, output_field=TextField())

# A minimum keeps the number of sleeping environments finite too.
quotas.consumers.append(
    quotas.Consumer(Environment.objects.filter(LIVE), Sum(Greatest("workspace_bytes", quotas.MIB)))
)


def enforce_growth(environment: Environment, template_id: str | None) -> None:
    """Raise OverQuota if the running environment has been given a larger template than its quota allows."""
    if template_id and environment.needs_pod:
        present = sizes.get_size(environment.started_template_id)
        if sizes.largest(present, sizes.get_size(template_id)) != present:
            quotas.enforce(environment.organization_id, environment.project_id, quotas.COMPUTE)


def check_start(environment: Environment, template_id: str) -> None:
    """Raise OverQuota if the environment has no pod, and there is no room to start it with that template."""
    if not environment.needs_pod:
        quotas.check(
            environment.organization_id,
            environment.project_id,
            quotas.QuotaUse._fields,
            sizes.get_size(template_id),
        )
