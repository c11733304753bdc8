"""The columns that let a session outlast its pause, as E2B's sandboxes do.

A pod is kept for an hour of a pause. To keep its files for longer, a session that has no name takes its own
id as its name. It then sleeps and wakes as any named session does, and that id stays its address.
"""

from datetime import datetime, timedelta

from django.db import models


class OnTimeout(models.TextChoices):
    """What happens to a running session at the end of its lifetime."""

    END = "end", "It ends"
    PAUSE = "pause", "It is paused"
    SLEEP = "sleep", "It is paused, and keeps only its files"


class PausePolicy(models.Model):
    on_timeout = models.CharField(max_length=8, choices=OnTimeout, default=OnTimeout.END, db_default="end")
    auto_resume_s = models.FloatField(null=True)
    """The lifetime that it gets when a request resumes it. With None, a request does not resume it."""
    paused_retention_s = models.FloatField(null=True)
    """For how long after `paused_at` its files are kept. With None, they are kept until it is deleted."""
    paused_at = models.DateTimeField(null=True)
    """When it last stopped running, by a pause or by its end."""

    class Meta:
        abstract = True

    @property
    def retained_until(self) -> datetime | None:
        """When the files of a paused or sleeping session are deleted, or None if never."""
        if self.paused_at and self.paused_retention_s:
            return self.paused_at + timedelta(seconds=self.paused_retention_s)
        return None
