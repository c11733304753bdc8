from billing import lifecycle, rating
from billing.models import BillingInterval, Invoice
from kimo.core.observability.heartbeats import PORTER
from kimo.core.scheduling.concurrency import ConcurrencyLimit
from kimo.core.scheduling.controllers import Controller, register

# At the end of a month every organization is due at once, and each uses a connection for seconds.
limit = ConcurrencyLimit(2, each=1)

register(
    Controller(
        name="stretch",  # Metrics know billing intervals by the name of their table.
        reconcile=rating.settle_usage,
        process=PORTER,
        rows=BillingInterval.objects.all(),
        key="organization",
        limit=limit,
    )
)
register(
    Controller(
        name="invoice",
        reconcile=lifecycle.apply_deadlines,
        process=PORTER,
        rows=Invoice.objects.all(),
        key="organization",  # An organization's invoices must be numbered in the order of their periods.
        claims=False,  # The `due_at` of an invoice is when its period or its term ends.
        limit=limit,
    )
)
