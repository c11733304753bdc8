"""The operations on an instance. Each commits a change to the row, and the reconciler updates the pods."""

from datetime import datetime

from django.db import IntegrityError, transaction
from django.db.models import Q
from django.utils import timezone

from environments.catalog import lifecycle as catalog
from environments.catalog.models import Template
from environments.kinds.challenges import deadlines, flags, reconciler, seats
from environments.kinds.challenges.models import LIVE, STARTED_STATES, Instance, Seat, instances
from environments.kinds.challenges.pods import check_tcp_ports
from environments.nodes.models import check_can_restart
from environments.pools import lifecycle as pools
from environments.runs import guest_requests
from kimo.core import crypto
from kimo.core.db import counters
from kimo.core.db.connections import violated_constraint
from kimo.core.db.ids import new_id
from kimo.core.errors import Invalid, InvalidTransition, QuotaExceeded
from kimo.core.storage import disk
from projects import quotas
from projects.models import Project, ProjectClosed

State = Instance.State
MAX_LAUNCH_ATTEMPTS = 10


def launch(
    project: Project,
    template: str,
    team: str,
    *,
    actor: str,
    ttl_override: float | None = None,
    ends_by: datetime | None = None,
) -> tuple[Instance, bool]:
    """Return the team's live instance of the challenge, creating one if need be, and whether it is new."""
    project.raise_if_halted()
    disk.admit_new_work()
    template_name = catalog.resolve_name(project.organization_id, template)
    live = instances().filter(LIVE, seat__project=project, seat__template_name=template_name, seat__team=team)
    for _ in range(MAX_LAUNCH_ATTEMPTS):
        if instance := live.first():
            deadlines.catch_up(instance, actor)  # This ends it if its time is up.
            if instance.live:
                return instance, False
        if project.closed:
            raise ProjectClosed(project)
        version = catalog.resolve(project.organization_id, template, allow_building=True)
        check_tcp_ports(version)
        _check_ttl("ttl_override", ttl_override, version)
        if ends_by and ends_by <= timezone.now():
            raise Invalid.field("ends_by", "That time has passed.")
        seat = seats.get_or_create(project, version.name, team)
        try:
            return _create(project, seat, version, ttl_override, ends_by, actor), True
        except IntegrityError as error:
            if violated_constraint(error) != "one_live_instance":
                raise
    raise InvalidTransition("This team's instance keeps changing. Try again.")


def extend(instance: Instance, ttl: float, *, actor: str) -> None:
    """Set the instance's lifetime to `ttl` seconds from its start. Raises if that is less, or it is over."""

    @transaction.atomic
    def attempt() -> bool:
        _check_not_ended(instance, "extend")
        _check_ttl("ttl", ttl, instance.template)
        if ttl < instance.ttl:
            error = f"It is the total from the start, and cannot be less than the present {instance.ttl:g} s."
            raise Invalid.field("ttl", error)
        has_time_left = Q(expires_at=None) | Q(expires_at__gt=timezone.now())
        lifetime = {"ttl_override": ttl, "expires_at": instance.expiry_for(ttl)}
        if updated := instance.update_and_mark_due(has_time_left, **lifetime):
            deadlines.catch_up(instance, actor)
            _check_not_ended(instance, "extend")  # Its project may just have closed.
        return updated

    instance.retry_on_conflict(attempt)
    if not instance.pod_ip:
        instance.enqueue_reconcile()  # Its pod may have failed while it was expiring.


def set_lifetime(instance: Instance, ttl: float, ends_by: datetime | None, *, actor: str) -> None:
    """Set the instance's TTL and closing time, unless it is over. This can shorten it or end it at once."""
    _check_ttl("ttl", ttl, instance.template)

    @transaction.atomic
    def attempt() -> bool:
        if instance.is_over:
            return True
        if updated := instance.update_and_mark_due(ttl_override=ttl, ends_by=ends_by):
            deadlines.catch_up(instance, actor)
        return updated

    instance.retry_on_conflict(attempt)


def restart(instance: Instance, *, actor: str) -> None:
    """Replace the instance's pod, and so its files and running runs. The flag, endpoint and expiry stay."""

    @transaction.atomic
    def attempt() -> bool:
        _check_not_ended(instance, "restart")
        instance.project.raise_if_halted()
        if instance.state not in STARTED_STATES:
            raise InvalidTransition(f"Cannot restart this instance: it is {instance.state}.")
        check_can_restart(Instance.kind)
        reset = {"restarting": True, "crashing_since": None, "health_changed_at": timezone.now()}
        columns = instance.columns_without_pod() | reset | {"generation": instance.generation + 1}
        if updated := instance.update_if_current(**columns, reason=f"Restarted by {actor}"):
            guest_requests.cancel_running(instance, "Its instance was restarted", actor)
        return updated

    instance.retry_on_conflict(attempt)
    instance.enqueue_reconcile()


def prepare_for_exec(instance: Instance, *, actor: str, for_files: bool = False) -> None:
    """Check that a run, a file call or a terminal may use the instance. Its lifetime does not change.

    Raises InvalidTransition if it has ended or its time is up, and the project's error if that is halted.
    An instance's files end with its pod, so no helper pod serves them, and `for_files` makes no difference.
    """
    _check_not_ended(instance, "use")
    instance.project.raise_if_halted()


def delete(instance: Instance, *, actor: str) -> None:
    """End the instance now, and queue the removal of its pod."""
    instance.transition_with_retry(Instance.remove, reason="Deleted on request", actor=actor)
    instance.enqueue_reconcile()


@transaction.atomic
def _create(
    project: Project,
    seat: Seat,
    template: Template,
    ttl_override: float | None,
    ends_by: datetime | None,
    actor: str,
) -> Instance:
    """Create and return the seat's instance, from a warm pool's spare if there is one.

    Raises IntegrityError if the seat has a live instance, QuotaExceeded at a limit, or ProjectClosed.
    """
    spare = pools.claim(template, Instance.kind)
    instance_id = spare.id if spare else new_id(Instance.id_prefix)
    secret_env = spare.secret_env if spare and spare.secret_env else flags.new_secrets(template)
    flag = secret_env[flags.VARIABLE]
    instance = Instance(
        id=instance_id,
        organization_id=project.organization_id,
        project=project,
        seat=seat,
        template=template,
        ttl_override=ttl_override,
        ends_by=ends_by,
        sealed_flag=crypto.seal(flag, instance_id),
        flag_digest=crypto.digest(flag),
        warm=spare is not None,
        public_ports=spare.public_ports if spare else {},
    ).save_new(reason="Launched", actor=actor)
    reconciler.start_if_template_ready(instance, actor)
    if spare:
        instance.transition_to(Instance.run, reason="Claimed from the pool", actor=actor, pod=spare.pod)
    _count_against_limits(instance)  # This comes late, because its lock serializes the template's launches.
    deadlines.catch_up(instance, actor)
    if project.closed:  # It has closed meanwhile, so roll everything back.
        raise ProjectClosed(project)
    quotas.enforce(project.organization_id, project.pk, quotas.COMPUTE)
    instance.enqueue_reconcile()
    return instance


def _count_against_limits(instance: Instance) -> None:
    """Increment the template's and the team's instance counters. Raises QuotaExceeded if either is full."""
    if not counters.increment(instance.template_counter, limit := instance.definition.max_instances):
        raise QuotaExceeded(f"{instance.template.name} has as many live instances as it may ({limit}).")
    if not counters.increment(instance.team_counter, limit := instance.project.max_instances_per_team):
        raise QuotaExceeded(
            f"The team has as many live instances as its project allows ({limit}). End one first."
        )


def _check_ttl(field: str, ttl: float | None, template: Template) -> None:
    if ttl and ttl > (max_ttl := template.definition.max_ttl):
        raise Invalid.field(field, f"It is longer than the template's max_ttl, {max_ttl:g} s.")


def _check_not_ended(instance: Instance, action: str) -> None:
    """Raise InvalidTransition, naming `action`, if the instance has ended or its time has run out."""
    if not instance.live:
        raise InvalidTransition(f"Cannot {action} this instance: it is {instance.state}. Launch another.")
    if instance.is_over:
        raise InvalidTransition(f"Cannot {action} this instance: its time has run out. Launch another.")
