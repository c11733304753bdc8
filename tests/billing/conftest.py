"""Fixtures that test billing without pods. Tests make the transitions and reports, and set the clock."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
import time_machine
from django.conf import settings

from billing import lifecycle, meters
from environments.kinds.sandboxes.endings import end
from environments.kinds.sandboxes.models import Cause, Reason, Session
from environments.runtime.pod import Pod
from environments.runtime.spec import Owner, PodRef
from tests.support.api import Api, expect
from tests.support.runtimes import row_of, run_billing

START = datetime(2031, 3, 10, 12, tzinfo=UTC)
APRIL = datetime(2031, 4, 1, tzinfo=UTC)
POD = Pod(
    ref=PodRef(Owner("", "", "")), uid="", created_at=START, ip="127.0.0.1", ports={"web": 1}, ready=True
)
BY = {"reason": "By hand", "actor": "test"}
SESSION = meters.get_compute_meter(1, "session")


class Clock:
    def __init__(self, traveller):
        self.set = traveller.move_to

    @property
    def now(self):
        return datetime.now(UTC)

    def wait(self, seconds):
        self.set(self.now + timedelta(seconds=seconds))


class BillingDriver:
    """Drives sessions through their states and reports their usage, in place of workers and meters."""

    def __init__(self, api, clock):
        self.api, self.clock, self.meter = api, clock, Api.in_process(settings.METER_TOKEN)

    def session(self, api=None, **body):
        session = (api or self.api).session(**{"max_lifetime_s": "30d", "idle_timeout_s": "30d"} | body)
        row_of(session).transition_to(Session.mark_running, pod=POD, guest=None, **BY)
        session.since = self.clock.now
        return session

    def transition(self, session, transition, *, is_applied=True):
        """Pause or resume the session. If `is_applied`, also record that its pod has followed."""
        (row := row_of(session)).transition_to(transition, **BY)
        if is_applied:
            is_paused = row.state == Session.State.PAUSED
            effect = {"freeze_problem": ""} if is_paused else {"thawed_pause_serial": row.pause_serial}
            row.update_if_current(applied_pause_serial=row.pause_serial, **effect)

    def end(self, session, reason=Reason.CLIENT_DELETE):
        end(row_of(session), Cause(reason, "By hand"), actor="test")

    def report(self, *usage_reports, node="node-1"):
        """Post usage reports as a node's meter. Each is (workload, since, until[, generation])."""
        body = [
            {"subject": each.id, "generation": [*rest, 1][0], "since": a.timestamp(), "until": b.timestamp()}
            for each, a, b, *rest in usage_reports
        ]
        return expect(
            self.meter.post("meter", json={"format": 1, "node": node, "can_see": True, "sightings": body}),
            200,
        )

    def run_for(self, session, seconds):
        self.clock.wait(seconds)
        self.report((session, session.since, self.clock.now))
        return session

    def settle(self):
        run_billing()


@pytest.fixture
def clock():
    with time_machine.travel(START, tick=False) as traveller:
        yield Clock(traveller)


@pytest.fixture
def organization(clock, organization):
    """Create the organization at START. A second of compute costs 0.01, and a GiB-month 1.00."""
    for meter in meters.list_meters():
        lifecycle.set_price(meter, Decimal("1" if meter in meters.STORAGE else "0.01"), actor="test")
    return organization


@pytest.fixture
def billing(api, clock):
    return BillingDriver(api, clock)
