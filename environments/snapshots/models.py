from datetime import timedelta
from functools import cached_property
from typing import Any

from django.db import models
from django.db.models import OuterRef, Q, Subquery, Sum
from django.db.models.functions import Coalesce
from django.utils import timezone
from django_fsm import FSMField, transition

from billing import meters
from billing.metered import Metered, Rate
from environments.catalog.models import Template
from kimo.core import crypto
from kimo.core.db import counters
from kimo.core.db.schema import due_index, id_field, newest_first_index, optional_id_field
from kimo.core.db.state_machine import Columns
from kimo.core.scheduling.deadlines import due_soon
from kimo.core.scheduling.leases import Leased
from projects.models import InOrganization, Ownership, Project

# Version 2 has sparse files, and folders that are nested more than 128 deep. It reads version 1 as it is.
FORMAT = 2
BLOCK_FORMAT = 1
RECOVERY_PERIOD = timedelta(days=3)
BEING_SAVED = ("creating", "uploading")
ENDED_STATES = ("deleted", "error")
HAS_BLOCKS = Q(state__in=("ready", "deleting"))
KEPT_FOR_FREE = ("rollback", "recovery")


class Snapshot(Metered, Leased):
    class State(models.TextChoices):
        CREATING = "creating"
        UPLOADING = "uploading"
        READY = "ready"
        ERROR = "error"
        DELETING = "deleting"
        DELETED = "deleted"

    class Trigger(models.TextChoices):
        """Why a snapshot was taken."""

        REQUEST = "request"
        SCHEDULE = "schedule"
        FINAL = "final"
        PUBLISH = "publish"
        UPDATE = "update"
        TEMPLATE = "template"

    class KeptFor(models.TextChoices):
        """Why a snapshot is kept, which decides for how long and who pays."""

        OWNER = "owner"
        SCHEDULE = "schedule"
        NAME = "name"
        ROLLBACK = "rollback"
        RECOVERY = "recovery"

    class Origin(models.TextChoices):
        """Where a snapshot's files are read from."""

        POD = "pod", "its source's running pod"
        STORE = "store", "a helper pod, once its source has no other"
        POD_OR_STORE = "pod_or_store", "whichever of those there is"
        ARCHIVE = "archive", "its template's archive"
        PARENT = "parent", "the snapshot that its source sleeps in"

    id_prefix = "snp"
    ownership_column = "source_id"
    kind = "snapshot"
    transitional_states = (State.CREATING, State.UPLOADING, State.DELETING)
    billed_states = (State.READY,)
    rate_columns = ("expires_at", "kept_for")

    project = models.ForeignKey(Project, models.PROTECT, null=True, related_name="+", db_index=False)
    """None for the starting snapshot of a template."""
    template = models.ForeignKey(Template, models.PROTECT, related_name="+")
    tier = models.PositiveSmallIntegerField()
    name = models.CharField(max_length=100, blank=True)
    # These two are not foreign keys, because they outlive the rows that they name.
    source_id = id_field()
    parent_id = id_field(blank=True)
    expires_at = models.DateTimeField(null=True)
    trigger = models.CharField(max_length=16, choices=Trigger, default=Trigger.REQUEST, db_default="request")
    kept_for = models.CharField(max_length=16, choices=KeptFor, default=KeptFor.OWNER, db_default="owner")
    origin = models.CharField(max_length=16, choices=Origin, default=Origin.POD, db_default="pod")
    target_id = optional_id_field(db_collation="C")
    """What it is kept for: the environment that it was published to, or a named session's `line_id`."""
    delivered_snapshot_id = optional_id_field()
    """The snapshot last published to the source environment, or empty if that had its template's files."""
    manifest_id = optional_id_field()
    """The record of which files were delivered to the source environment, if that was ever updated."""

    sealed_env = models.TextField(blank=True, default="", db_default="")
    """Its source's variables, encrypted, if a session that starts from it is to have them too."""

    state = FSMField(choices=State, default=State.CREATING, editable=False)
    due_at = models.DateTimeField(null=True)
    format = models.PositiveSmallIntegerField(default=FORMAT)
    size_bytes = models.BigIntegerField(null=True)
    entries = models.IntegerField(null=True)
    frozen_ms = models.IntegerField(null=True)
    stored_bytes = models.BigIntegerField(default=0)
    """The compressed size of all the blocks that it uses, whichever snapshot is charged for them."""

    own_bytes = models.BigIntegerField(default=0, db_default=0)
    """The compressed size of the blocks that it is the `payer` of, kept here for quotas to count."""
    spooled = models.JSONField(null=True)
    """Until it is uploaded: the folder that its capture is in, and the checksum of each stream there."""
    troubled_since = models.DateTimeField(null=True)
    """Since when every attempt at its capture or its upload has failed."""
    unseen_since = models.DateTimeField(null=True)
    """Since when no porter that tried to upload it has found its capture in the spool."""
    guest_failed = models.BooleanField(default=False)
    """Whether its capture failed because the pod or the guest died, and not because of the files."""

    class Meta:
        indexes = [
            newest_first_index(name="snapshot_list"),
            newest_first_index("organization", name="snapshot_by_org"),
            models.Index(fields=["source_id"], name="snapshot_by_source"),
            models.Index(
                fields=["target_id"],
                condition=Q(kept_for__in=("name", "rollback")),
                name="snapshot_by_target",
            ),
            models.Index(
                fields=["organization", "created_at"], condition=Q(state="creating"), name="snapshot_queue"
            ),
            models.Index(fields=["parent_id"], name="snapshot_by_parent"),
            due_index("snapshot_due"),
            models.Index(fields=["organization"], condition=HAS_BLOCKS, name="snapshot_stored"),
        ]

    def __str__(self) -> str:
        return self.name or self.pk

    @transition(state, source=State.CREATING, target=State.UPLOADING)
    def upload(self, **capture: Any) -> Columns:
        """Record the finished capture: `capture` has its sizes and its place in the spool."""
        return {**capture, "troubled_since": None}

    @transition(state, source=State.UPLOADING, target=State.READY)
    def finish(self, stored_bytes: int) -> Columns:
        """Make it ready, and due at its expiry. One kept only for recovery gets the default expiry."""
        expires_at = self.expires_at
        if self.kept_for == self.KeptFor.RECOVERY and not expires_at:
            expires_at = timezone.now() + RECOVERY_PERIOD
        expiry = {"expires_at": expires_at, "due_at": expires_at}
        sizes = {"stored_bytes": stored_bytes, "own_bytes": self._sum_charged()}
        return {**sizes, "spooled": None, "troubled_since": None, **expiry}

    @transition(state, source=[State.CREATING, State.UPLOADING], target=State.ERROR)
    def fail(self, guest_failed: bool = False, *, revoke_lease: bool = False) -> Columns:
        """Give it up. A caller without its lease passes `revoke_lease`, to stop the porter that has it."""
        lease = self.revoked_lease() if revoke_lease else {}
        return {"guest_failed": guest_failed, "spooled": None, "sealed_env": "", "due_at": due_soon()} | lease

    @transition(state, source=State.READY, target=State.DELETING)
    def delete_data(self) -> Columns:
        return {"due_at": due_soon(), "sealed_env": ""}

    @transition(state, source=State.DELETING, target=State.DELETED)
    def mark_deleted(self) -> Columns:
        return {"stored_bytes": 0, "due_at": None}

    def on_transition(self) -> None:
        """Let go of the parent that it was copied from, and free its quota once it has ended."""
        if self.origin == self.Origin.PARENT:
            Hold.objects.filter(holder_id=self.pk).delete()
        if self.state in ENDED_STATES and self.counts_to_quota:
            counters.decrement(self.quota_counter)

    def event_data(self) -> dict[str, Any]:
        data = {"name": self.name or None, "session_id": self.session_id, "size_bytes": self.size_bytes}
        data |= {"environment_id": self.environment_id, "trigger": self.trigger}
        return {"organization": self.organization_id, "project": self.project_id, **data}

    def get_rate(self) -> Rate | None:
        return None if self.is_free else Rate(meters.SNAPSHOT, self._sum_charged(), ends_by=self.expires_at)

    def _sum_charged(self) -> int:
        """Return the compressed size of the stored blocks that are charged to this snapshot."""
        return self.blocks.filter(KEPT).aggregate(total=Sum("stored_bytes", default=0))["total"]

    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= timezone.now()

    @property
    def name_on_bill(self) -> str:
        """Its name, unless it is of a personal workload, since every member may read an invoice."""
        return self.pk if Ownership.objects.filter(pk=self.source_id).exists() else str(self)

    @property
    def env(self) -> dict[str, str]:
        return crypto.unseal(self.sealed_env, self.pk) if self.sealed_env else {}

    @property
    def session_id(self) -> str | None:
        return self.source_id if self.source_id.startswith("ses-") else None

    @property
    def environment_id(self) -> str | None:
        return self.source_id if self.source_id.startswith("env-") else None

    @property
    def is_free(self) -> bool:
        """Whether it costs nothing: nobody asked to keep it, or it is a template's starting snapshot."""
        return not self.project_id or self.kept_for in KEPT_FOR_FREE

    @property
    def counts_to_quota(self) -> bool:
        """Whether it counts towards its organization's limit. Those that Kimo takes by itself do not."""
        return self.trigger in (self.Trigger.REQUEST, self.Trigger.SCHEDULE)

    @property
    def is_usable(self) -> bool:
        return self.state == self.State.READY and not self.has_expired()

    @property
    def quota_counter(self) -> str:
        return f"snapshots/{self.organization_id}"

    @cached_property
    def billed_bytes(self) -> int:
        """The compressed size of the blocks charged to it. `with_charges` sets this for many at once."""
        return self._sum_charged()

    @property
    def shared_bytes(self) -> int:
        """The compressed size of the blocks that it uses and another snapshot is charged for."""
        return max(self.stored_bytes - self.billed_bytes, 0)


class Block(InOrganization):
    """A piece of a stream, kept as one object in storage. Its row is written first and removed last."""

    class State(models.TextChoices):
        WRITING = "writing"
        STORED = "stored"
        DAMAGED = "damaged"
        DOOMED = "doomed"  # No snapshot uses it, and it waits to be deleted from storage.

    digest = models.CharField(max_length=64, db_collation="C")
    """The SHA-256 of its content, before compression."""
    length = models.IntegerField()
    stored_bytes = models.IntegerField(default=0)
    state = models.CharField(max_length=8, choices=State, default=State.WRITING)
    payer = models.ForeignKey(Snapshot, models.PROTECT, related_name="blocks")
    """The snapshot that is charged for it. For a doomed block, the snapshot that must delete it."""

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["organization", "digest"],
                condition=Q(state__in=["stored", "damaged"]),
                name="one_block",
            )
        ]

    def __str__(self) -> str:
        return self.digest

    @property
    def key(self) -> str:
        """Its key in storage. The row's id is in it, so that a late deletion spares a newer copy."""
        return f"blocks/v{BLOCK_FORMAT}/{self.organization_id}/{self.digest[:2]}/{self.digest}-{self.pk}"


KEPT = Q(state__in=[Block.State.STORED, Block.State.DAMAGED])


class Use(models.Model):
    """A block's place in one of a snapshot's two streams."""

    class Stream(models.TextChoices):
        ENTRIES = "entries"
        CONTENT = "content"

    snapshot = models.ForeignKey(Snapshot, models.PROTECT, related_name="uses", db_index=False)
    stream = models.CharField(max_length=8, choices=Stream)
    position = models.IntegerField()
    block = models.ForeignKey(Block, models.DO_NOTHING, related_name="uses")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["snapshot", "stream", "position"], name="one_use")]

    def __str__(self) -> str:
        return f"{self.snapshot_id}: {self.stream} {self.position}"


class Hold(models.Model):
    """Keeps a snapshot's blocks from being deleted while a workload is starting from it."""

    holder_id = id_field(primary_key=True)
    snapshot = models.ForeignKey(Snapshot, models.PROTECT, related_name="holds")

    def __str__(self) -> str:
        return self.holder_id


def with_charges(snapshots: models.QuerySet[Snapshot]) -> models.QuerySet[Any]:
    """Return the queryset with `billed_bytes` computed for each snapshot, in the same query."""
    charged = Block.objects.filter(KEPT, payer=OuterRef("pk")).values("payer")
    total = Subquery(charged.annotate(total=Sum("stored_bytes")).values("total"))
    return snapshots.annotate(billed_bytes=Coalesce(total, 0))  # type: ignore[no-redef]
