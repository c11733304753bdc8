"""Tests of what a meter makes of a kubelet's stale answers. The kubelet is a model, and so are the clocks."""

import json
import math
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import formatdate

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from urllib3 import HTTPResponse

from environments.meter.kubelet_poller import KubeletPoller
from environments.meter.meter import Meter
from environments.meter.wal import WriteAheadLog
from environments.meter.wire import Receipt
from environments.runtime.kubernetes import manifests
from environments.runtime.kubernetes.kubelet import Kubelet

STARTED_AT = 10


@dataclass
class Story:
    """One pod, whose command starts at STARTED_AT. Times are true ones, which Kimo's clock shows."""

    ended_at: float
    restarted_at: float = math.inf
    deleted_at: float = math.inf
    removed_at: float = math.inf
    status_lag_s: float = 1
    date_ahead_s: float = 1_900_000_000
    date_set_at: float = math.inf
    date_step_s: float = 0
    meter_restarts_at: float = math.inf

    def date(self, at):
        return math.floor(at + self.date_ahead_s + (self.date_step_s if at >= self.date_set_at else 0))

    @property
    def recorded_end(self):
        """The true time that the pod's `finishedAt` stands for."""
        step_s = self.date_step_s if self.ended_at >= self.date_set_at else 0
        return self.date(self.ended_at) - self.date_ahead_s - step_s

    def pods(self, now):
        shown_at, status = now - self.status_lag_s, {"name": "main", "restartCount": 0}
        ending = {
            "terminated": {"finishedAt": datetime.fromtimestamp(self.date(self.ended_at), UTC).isoformat()}
        }
        if shown_at >= self.restarted_at:
            status |= {"state": {"running": {}}, "lastState": ending, "restartCount": 1}
        else:
            status["state"] = ending if shown_at >= self.ended_at else {"running": {}}
        labels = {manifests.OWNER: "ses-1", manifests.GENERATION: "1"}
        metadata = {"uid": "u", "namespace": "kimo", "labels": labels}
        metadata |= {"deletionTimestamp": "soon"} if now >= self.deleted_at else {}
        pod = {"metadata": metadata, "status": {"containerStatuses": [status]}}
        return [pod] if shown_at >= STARTED_AT and now < self.removed_at else []

    def running_pods(self, now):
        is_alive = STARTED_AT <= now < self.ended_at or now >= self.restarted_at
        return [{"metadata": {"uid": "u"}, "spec": {"containers": [{"name": "main"}]}}] * is_alive


class Simulation:
    def __init__(self, story, folder):
        self.story, self.now, self.reported = story, 0.0, []
        self.cached, self.cached_at = [], -math.inf
        self.log = WriteAheadLog(folder / "node-1.log")
        self.log.path.unlink(missing_ok=True)

    def get(self, path):
        self.now += 0.004
        if self.now - self.cached_at > 3:
            self.cached, self.cached_at = self.story.running_pods(self.now), self.now
        items = self.story.pods(self.now) if path == "/pods" else self.cached
        date = formatdate(self.story.date(self.now), usegmt=True)
        return HTTPResponse(json.dumps({"items": items}).encode(), {"Date": date}, 200)

    def receive(self, report):
        self.reported += [(each.since, each.until) for each in report.intervals if each.since < each.until]
        return Receipt(self.now, self.now)

    def run(self):
        """Meter the story, and return the start and the end of each span of time that was reported."""
        end = self.story.ended_at + 15
        for stop in (min(self.story.meter_restarts_at, end), end):
            kubelet = Kubelet(None, "https://node", ca_file="", meter_token=None, namespace="kimo")
            kubelet._get = self.get
            poller = KubeletPoller(kubelet.list_commands, lambda: self.now)
            meter = Meter("node-1", self.log, "boot", lambda: self.now)
            while self.now < stop:
                meter.poll(poller.list_running), meter.deliver(self.receive)
                self.now += poller.get_poll_s()
        return sorted(dict(self.reported).items())


@pytest.fixture
def meter(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return lambda story: Simulation(story, tmp_path).run()


def test_no_report_lies_past_the_recorded_end(meter):
    @settings(
        max_examples=int(os.environ.get("KIMO_TEST_EXAMPLES", 60)),
        deadline=None,
        suppress_health_check=list(HealthCheck),
        database=None,
    )
    @given(st.data())
    def check(data):
        def draw_time(low, high):
            return data.draw(st.just(math.inf) | st.floats(low, high))

        ended_at = data.draw(st.floats(STARTED_AT, STARTED_AT + 9))
        story = Story(
            ended_at,
            deleted_at=(deleted_at := draw_time(ended_at - 3, ended_at + 3)),
            removed_at=deleted_at + data.draw(st.floats(0, 4)),
            status_lag_s=data.draw(st.floats(0, 8)),
            date_ahead_s=data.draw(st.floats(1e4, 4e9)),
            date_set_at=draw_time(ended_at - 5, ended_at + 5),
            date_step_s=data.draw(st.sampled_from([-3600, -2.5, 2.5, 3600])),
            meter_restarts_at=draw_time(ended_at - 5, ended_at + 5),
        )
        for since, until in meter(story):
            assert STARTED_AT <= since < until <= min(story.recorded_end, story.deleted_at)

    check()


def test_no_report_lies_past_the_recorded_end_however_old_the_cache_is_then(meter):
    for tenths in range(200, 232):
        ended_at = tenths / 10  # The node's date is about to begin a new second then.
        story = Story(ended_at, status_lag_s=8, date_ahead_s=1_900_000_000.99 - ended_at)

        assert meter(story)[-1][1] <= story.recorded_end


@pytest.mark.parametrize("date_ahead_s", [1_900_000_000.3, 86_400.9])
@pytest.mark.parametrize("ended_at", [13.9, 30.1, 31.5, 32.9])
def test_a_command_is_reported_from_its_first_status_to_its_recorded_end(meter, ended_at, date_ahead_s):
    story = Story(ended_at, date_ahead_s=date_ahead_s)

    spans = meter(story)

    assert spans[0][0] <= STARTED_AT + story.status_lag_s + 0.55
    assert story.recorded_end - 0.55 <= spans[-1][1] <= story.recorded_end


@pytest.mark.parametrize("deleted_at", [30.1, 30.3, 30.5])
def test_a_deleted_pod_that_shows_its_end_only_briefly_is_reported_until_then(meter, deleted_at):
    story = Story(deleted_at + 0.6, deleted_at=deleted_at, removed_at=deleted_at + 0.95, status_lag_s=0.2)

    assert meter(story)[-1][1] >= min(story.recorded_end, deleted_at) - 0.55


def test_an_end_from_before_the_date_was_set_back_is_not_believed(meter):
    assert meter(Story(11, status_lag_s=6, date_set_at=12, date_step_s=-3600)) == []


def test_a_grace_period_is_not_reported_and_the_time_before_it_is(meter):
    assert 29.4 <= meter(Story(40, deleted_at=30))[-1][1] <= 30


def test_a_pod_that_is_removed_with_no_recorded_end_loses_only_the_unconfirmed_seconds(meter):
    assert 25.4 <= meter(Story(30, deleted_at=30, removed_at=30))[-1][1] <= 26


def test_the_end_before_a_restart_is_read_from_the_last_state(meter):
    spans = meter(Story(30.5, restarted_at=30.6))

    assert 29.4 <= max(until for since, until in spans if since < 30) <= 30
    assert 30.6 < min(since for since, _ in spans if since > 30) < 32.2


def test_a_restart_that_no_status_shows_does_not_cover_the_time_between(meter):
    spans = meter(Story(30.5, restarted_at=35, status_lag_s=15))

    assert 25 < max(until for _, until in spans) <= 30
