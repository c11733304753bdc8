from billing.models import BillingInterval
from environments.kinds.sandboxes import deadlines, lifecycle
from environments.kinds.sandboxes.models import Session
from tests.support.needs import on_local
from tests.support.waiting import later


@on_local
def test_changing_the_lifetime_moves_the_billing_interval_end_and_the_expiry(api, runtime):
    session = runtime.session(api, max_lifetime_s=300, idle_timeout_s="1d")
    stale = Session.objects.get()
    lifecycle.set_time_left(row := Session.objects.get(), 3000, actor="test")
    assert BillingInterval.objects.get(subject=session.id).ends_by == row.expires_at > stale.expires_at
    with later(600):
        deadlines.end_if_overdue(stale, "test")
        assert session["state"] == "running"
    with later(3600):
        deadlines.end_if_overdue(row, "test")
    assert session["state"] == "expired"
