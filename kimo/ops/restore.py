"""The world has moved on since a backup was made. This keeps the database from acting as if it had not.

It runs while none of Kimo's processes does, and can run twice.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import timedelta

from django.contrib.sessions.models import Session as ConsoleLogin
from django.db import connection, transaction
from django.db.models import Q
from django.utils import timezone

from billing.metered import Metered
from billing.models import Stretch
from billing.payments import restore as payments
from environments.kinds.challenges.models import Instance
from environments.kinds.sandboxes import restore as sessions
from environments.kinds.sandboxes.models import LONGEST_PAUSE, STARTED, Session
from environments.kinds.workspaces import restore as workspaces
from environments.kinds.workspaces.models import Environment
from environments.pools.models import Spare
from environments.runs import queue
from environments.runs.models import UNFINISHED, Run
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import MAIN
from environments.snapshots import ledger
from environments.snapshots.models import KEPT, Block, Snapshot
from environments.volumes.models import Volume
from environments.workloads.models import LoginLink
from kimo.core import crypto
from kimo.core.models import Counter
from kimo.core.scheduling.deadlines import soon
from kimo.core.storage import objects
from projects.webhooks.models import Webhook

ACTOR = "restore"
# More than can have been used since the backup.
EVENTS_SKIPPED, TURNS_SKIPPED = 10**10, 10**6
SNAPSHOT_GRACE = timedelta(days=7)
SEALED = {Environment: "sealed_secret_env", Instance: "sealed_flag", Webhook: "sealed_secret"}


def catch_up(last_invoice: int = 0) -> list[str]:
    """Returns what an operator should know. All is read first, so that an outage changes nothing."""
    folders, disks = workspaces.survey(), current.volumes().list()
    pods, lost, attempts = current.workloads().list(), _lost_blocks(), payments.survey()
    with transaction.atomic():
        # What has been paused or deleted since, or is on an invoice that is lost, must not be charged for.
        Stretch.objects.filter(ended_at=None).update(started_at=timezone.now())
        _skip_numbers(max(last_invoice, payments.last_number(attempts)))
        _distrust_what_was_under_way()
        _renew_sessions()
        return [
            *_check_secret_key(),
            *workspaces.follow(folders.environments, actor=ACTOR),
            *_follow_volumes(disks),
            *_follow_snapshots(lost),
            *sessions.follow(folders.sessions, _sessions_with(pods), actor=ACTOR),
            *payments.follow(attempts, actor=ACTOR),
        ]


def _skip_numbers(last_invoice: int) -> None:
    with connection.cursor() as cursor:  # Receivers drop an event whose number is below one that they have.
        cursor.execute("SELECT setval('event_sequence', nextval('event_sequence') + %s)", [EVENTS_SKIPPED])
    Counter.objects.get_or_create(name="invoices", defaults={"used": 0})
    Counter.objects.filter(name="invoices", used__lt=last_invoice).update(used=last_invoice)


def _distrust_what_was_under_way() -> None:
    # A spare may have been claimed. With no row, it is neither handed out again nor has its workspace wiped.
    Spare.objects.all().delete()
    detail = "Kimo was restored from a backup, and this may have run since that was made"
    for run in Run.objects.filter(UNFINISHED, Q(state=Run.State.QUEUED) | ~Q(sealed_input="")):
        queue.end(run, Run.cancel, reason="session_ended", detail=detail, actor=ACTOR, due_at=soon())
    LoginLink.objects.all().delete()
    ConsoleLogin.objects.all().delete()


def _renew_sessions() -> None:
    """They may have been in use all along. A guest heeds no turn below the last that it has had."""
    for session in Session.objects.filter(STARTED):
        is_paused = session.state == Session.State.PAUSED
        idle_at = timezone.now() + LONGEST_PAUSE if is_paused else session.idle_from_now()
        session.amend(turn=session.turn + TURNS_SKIPPED, idle_at=idle_at, troubled_since=None, due_at=soon())
        session.follow_rate(timezone.now())


def _check_secret_key() -> Iterator[str]:
    for model, column in SEALED.items():
        newest = model._default_manager.exclude(**{column: ""}).order_by("-created_at")
        for pk, sealed in newest.values_list("pk", column)[:1]:
            with suppress(crypto.Unreadable):
                crypto.unseal(sealed, pk)
                continue
            yield f"KIMO_SECRET_KEY does not open the secrets of {pk}. Set the one that goes with the backup."


def _follow_volumes(disks: Collection[str]) -> Iterator[str]:
    # One whose trial failed would be removed, with whatever has been put on it.
    for volume in Volume.objects.filter(state=Volume.State.CREATING, pk__in=disks):
        volume.move(Volume.finish, reason="Its disk was found after a restore", actor=ACTOR)
    for volume in Volume.objects.filter(state__in=Volume.billed_states):
        _charge(volume, only_if=volume.pk in disks)
        if volume.pk not in disks:
            yield f"The disk of {volume.pk} is missing. Restore it, or delete the volume."
    for volume_id in sorted(set(disks) - set(Volume.objects.values_list("pk", flat=True))):
        yield f"The disk {volume_id} has no volume. It is left as it is."


def _follow_snapshots(lost: list[Block]) -> Iterator[str]:
    for block in lost:  # Or a new snapshot of the same content would rely on it.
        ledger.report_damage(block)
    ready = Snapshot.objects.filter(state=Snapshot.State.READY)
    broken = set(ready.filter(uses__block__in=lost).values_list("pk", flat=True))
    for snapshot in ready:
        _charge(snapshot, only_if=snapshot.pk not in broken)
        if snapshot.pk in broken:
            yield f"The snapshot {snapshot.pk} lacks blocks. Restore them, or delete it."
    # An expiry may have been put off since. This leaves the charge to end at the old one.
    spared_until = timezone.now() + SNAPSHOT_GRACE
    ready.filter(expires_at__lt=spared_until).update(expires_at=spared_until, due_at=spared_until)


def _charge(stored: Metered, *, only_if: bool) -> None:
    now, going_on = timezone.now(), Stretch.objects.filter(subject=stored.pk, ended_at=None)
    if not only_if:
        going_on.update(started_at=now, ended_at=now, due_at=None)
    elif not going_on.exists():  # An earlier call found it missing.
        stored.follow_rate(now)


def _sessions_with(pods: Collection[Pod]) -> set[str]:
    return {pod.ref.owner.id for pod in pods if (pod.ref.owner.kind, pod.ref.role) == (Session.kind, MAIN)}


def _lost_blocks() -> list[Block]:
    """One listing for each folder, where asking for each block would take hours on S3."""
    lost, folder, names = [], "", set[str]()
    kept = Block.objects.filter(KEPT)
    for block in kept.order_by("organization", "digest").iterator():
        place, _, name = block.key.rpartition("/")
        if place != folder:
            folder, names = place, set(objects.names_in(place))
        if name not in names:
            lost.append(block)
    return lost
