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
from environments.runtime.kubernetes.kubelet_connection import KubeletError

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
    has_debugging_handlers: bool = True
    stats_fail_from: float = math.inf
    stats_fail_until: float = math.inf
    stats_take_s: float = 0.1
    runtime: str = "containerd"
    stats_date_error_s: float = 0
    watched_after_end_s: float = 15

    def date(self, at):
        return math.floor(at + self.date_ahead_s + (self.date_step_s if at >= self.date_set_at else 0))

    def timestamp(self, at):
        return datetime.fromtimestamp(self.date(at), UTC).isoformat()

    @property
    def recorded_end(self):
        """The true time that the pod's `finishedAt` stands for."""
        step_s = self.date_step_s if self.ended_at >= self.date_set_at else 0
        return self.date(self.ended_at) - self.date_ahead_s - step_s

    def pods(self, now):
        shown_at, status = now - self.status_lag_s, {"name": "main", "restartCount": 0}
        status["containerID"] = f"{self.runtime}://1"
        ending = {"terminated": {"finishedAt": self.timestamp(self.ended_at)}}
        started_at = self.restarted_at if shown_at >= self.restarted_at else STARTED_AT
        running = {"running": {"startedAt": self.timestamp(started_at)}}
        if shown_at >= self.restarted_at:
            status |= {"state": running, "lastState": ending, "restartCount": 1}
        else:
            status["state"] = ending if shown_at >= self.ended_at else running
        labels = {manifests.OWNER: "ses-1", manifests.GENERATION: "1"}
        metadata = {"uid": "u", "namespace": "kimo", "labels": labels}
        metadata |= {"deletionTimestamp": "soon"} if now >= self.deleted_at else {}
        spec = {"restartPolicy": "Never" if self.restarted_at == math.inf else "Always"}
        pod = {"metadata": metadata, "spec": spec, "status": {"containerStatuses": [status]}}
        return [pod] if shown_at >= STARTED_AT and now < self.removed_at else []

    def running_pods(self, now):
        is_alive = STARTED_AT <= now < self.ended_at or now >= self.restarted_at
        return [{"metadata": {"uid": "u"}, "spec": {"containers": [{"name": "main"}]}}] * is_alive

    def stats(self, now):
        created_at = self.restarted_at if now >= self.restarted_at else STARTED_AT
        container = {"name": "main", "startTime": self.timestamp(created_at + self.stats_date_error_s)}
        return [{"podRef": {"uid": "u"}, "containers": [container]} for _ in self.running_pods(now)]


class Simulation:
    def __init__(self, story, folder):
        self.story, self.now, self.reported = story, 0.0, []
        self.cached, self.cached_at = [], -math.inf
        self.stats_requests, self.background = 0, []
        self.log = WriteAheadLog(folder / "node-1.log")
        self.log.path.unlink(missing_ok=True)

    def get(self, path, timeout_s=None):
        self.now += 0.004
        if path.startswith("/stats/summary"):
            return self.get_stats(path)
        if path == "/runningpods/" and not self.story.has_debugging_handlers:
            raise KubeletError(path, HTTPResponse(b"Debug endpoints are disabled.", status=405))
        if self.now - self.cached_at > 3:
            self.cached, self.cached_at = self.story.running_pods(self.now), self.now
        items = self.story.pods(self.now) if path == "/pods" else self.cached
        date = formatdate(self.story.date(self.now), usegmt=True)
        return HTTPResponse(json.dumps({"items": items}).encode(), {"Date": date}, 200)

    def get_stats(self, path):
        self.stats_requests += 1
        asked_at, self.now = self.now, self.now + self.story.stats_take_s
        if self.story.stats_fail_from <= asked_at < self.story.stats_fail_until:
            raise KubeletError(path, HTTPResponse(b"failed to list pod stats", status=500))
        return HTTPResponse(json.dumps({"pods": self.story.stats(asked_at)}).encode(), status=200)

    def run_background(self):
        """Run the poller's background tasks, in time that the polls do not wait for."""
        now = self.now
        while self.background:
            self.background.pop()()
        self.now = now

    def receive(self, report):
        self.reported += [(each.since, each.until) for each in report.intervals if each.since < each.until]
        return Receipt(self.now, self.now)

    def run(self):
        """Meter the story, and return the start and the end of each span of time that was reported."""
        end = self.story.ended_at + self.story.watched_after_end_s
        for stop in (min(self.story.meter_restarts_at, end), end):
            kubelet = Kubelet(None, "https://node", ca_file="", meter_token=None, namespace="kimo")
            kubelet._get = self.get
            poller = KubeletPoller(kubelet, lambda: self.now, self.background.append)
            meter = Meter("node-1", self.log, "boot", lambda: self.now)
            while self.now < stop:
                meter.poll(poller.list_running), meter.deliver(self.receive)
                self.run_background()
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
            has_debugging_handlers=data.draw(st.booleans()),
            stats_fail_from=draw_time(0, ended_at + 5),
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


@pytest.mark.parametrize("has_debugging_handlers", [True, False])
@pytest.mark.parametrize("ended_at", [30.1, 30.9, 31.6, 32.4])
def test_a_quick_restart_that_no_status_shows_ends_the_report(meter, ended_at, has_debugging_handlers):
    story = Story(ended_at, ended_at + 0.1, status_lag_s=16, has_debugging_handlers=has_debugging_handlers)

    assert ended_at - 7 <= meter(story)[-1][1] <= story.recorded_end


def test_a_restart_is_noticed_though_the_date_was_set_back_before_it(meter):
    story = Story(30.5, restarted_at=30.6, status_lag_s=16, date_set_at=29, date_step_s=-3600)

    assert meter(story)[-1][1] <= story.recorded_end


@pytest.mark.parametrize(("status_lag_s", "lost_s"), [(8, 0.55), (16, 5)])
def test_without_debugging_handlers_a_dead_container_is_not_reported(meter, status_lag_s, lost_s):
    story = Story(40.5, status_lag_s=status_lag_s, has_debugging_handlers=False)

    assert story.recorded_end - lost_s <= meter(story)[-1][1] <= story.recorded_end


def test_a_container_that_the_stats_refute_is_not_reported_however_late_its_status_is(meter):
    story = Story(420, restarted_at=420.1, status_lag_s=400, watched_after_end_s=390)

    assert 415 <= meter(story)[-1][1] <= story.recorded_end


def test_the_time_in_which_the_stats_failed_is_reported_when_they_work_again(meter):
    story = Story(60, restarted_at=60.1, status_lag_s=16, stats_fail_from=0, stats_fail_until=50)

    spans = meter(story)

    assert all(since < 26.6 for since, _ in spans)
    assert 55 <= max(until for _, until in spans) <= story.recorded_end


@pytest.mark.parametrize("trouble", [{"stats_fail_from": 0}, {"runtime": "cri-o", "stats_date_error_s": 2}])
def test_a_command_that_no_stats_confirm_is_reported_six_minutes_late(meter, trouble):
    story = Story(400, restarted_at=400.1, status_lag_s=16, **trouble)

    assert 54 <= meter(story)[-1][1] <= 55


@pytest.mark.parametrize(
    ("story", "requests"),
    [(Story(35), 0), (Story(35, restarted_at=35.1), 20), (Story(35, restarted_at=35.1, stats_take_s=5), 2)],
)
def test_the_stats_are_read_only_for_a_doubt_and_less_often_if_they_are_slow(tmp_path, story, requests):
    (simulation := Simulation(story, tmp_path)).run()

    assert requests * 0.75 <= simulation.stats_requests <= requests * 1.5
