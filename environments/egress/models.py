from django.db import models

from environments.kinds.sandboxes.models import Session
from environments.runtime.egress import MAX_NAME_CHARS
from environments.runtime.egress_filter.refusals import RefusalReason

EXPLANATIONS = {
    RefusalReason.NOT_ALLOWED: "Its egress does not list this name",
    RefusalReason.PRIVATE_ADDRESS: "The name resolves to a private address",
    RefusalReason.EXCLUDED_ADDRESS: "The name resolves to an address that its egress excludes",
    RefusalReason.NO_NAME: "The connection named no host in HTTP or TLS",
    RefusalReason.TOO_MANY_CONNECTIONS: "It had too many connections open",
}


class EgressRefusal(models.Model):
    """How often the egress filter has refused a session one name and port, for one reason."""

    session = models.ForeignKey(Session, models.CASCADE, related_name="egress_refusals", db_index=False)
    name = models.CharField(max_length=MAX_NAME_CHARS, blank=True)
    port = models.PositiveIntegerField()
    reason = models.CharField(max_length=32)
    count = models.PositiveBigIntegerField()
    first_at = models.DateTimeField()
    last_at = models.DateTimeField()

    class Meta:
        default_permissions = ()
        ordering = ["-last_at", "-id"]
        constraints = [
            models.UniqueConstraint(fields=["session", "name", "port", "reason"], name="egress_refusal_once")
        ]

    def __str__(self) -> str:
        return f"{self.name}:{self.port}"

    @property
    def explanation(self) -> str:
        return EXPLANATIONS[RefusalReason(self.reason)]
