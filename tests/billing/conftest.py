"""Billing with no pods: arrows are taken by hand, a meter's reports are written out, and the clock is set."""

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


class Books:
    def __init__(self, api, clock):
        self.api, self.clock, self.meter = api, clock, Api.in_process(settings.METER_TOKEN)

    def session(self, api=None, **body):
        session = (api or self.api).session(**{"max_lifetime_s": "30d", "idle_timeout_s": "30d"} | body)
        row_of(session).transition_to(Session.mark_running, pod=POD, guest=None, **BY)
        session.since = self.clock.now
        return session

    def pause_serial(self, session, transition, *, followed=True):
        (row := row_of(session)).transition_to(transition, **BY)
        if followed:
            row.update_if_current(applied_pause_serial=row.pause_serial, thawed_pause_serial=row.pause_serial)

    def end(self, session, reason=Reason.CLIENT_DELETE):
        end(row_of(session), Cause(reason, "By hand"), actor="test")

    def report(self, *sightings, node="node-1"):
        """Each is (workload, since, until), and may add a generation."""
        body = [
            {"subject": each.id, "generation": [*rest, 1][0], "since": a.timestamp(), "until": b.timestamp()}
            for each, a, b, *rest in sightings
        ]
        return expect(
            self.meter.post("meter", json={"format": 1, "node": node, "can_see": True, "sightings": body}),
            200,
        )

    def run_for(self, session, seconds):
        self.clock.wait(seconds)
        self.report((session, session.since, self.clock.now))
        return session

    def keep(self):
        run_billing()


@pytest.fixture
def clock():
    with time_machine.travel(START, tick=False) as traveller:
        yield Clock(traveller)


@pytest.fixture
def organization(clock, organization):
    """Made at START. A second of tier 1 costs a cent, and a GiB-month 1.00."""
    for meter in meters.list_meters():
        lifecycle.set_price(meter, Decimal("1" if meter in meters.STORAGE else "0.01"), actor="test")
    return organization


@pytest.fixture
def books(api, clock):
    return Books(api, clock)
