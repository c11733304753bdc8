"""Tests of the meter in isolation. The tests control both the node's clock and Kimo's."""

import os
from contextlib import suppress

import pytest

from environments.meter import meter as meter_module
from environments.meter.meter import Meter
from environments.meter.wal import WriteAheadLog
from environments.meter.wire import Receipt
from environments.runtime.pod import RunningCommand

POD = RunningCommand("uid/0", "ses-1", 1)
KIMO_AHEAD_S = 1_000_000


class MeterHarness:
    def __init__(self, path):
        self.log, self.now, self.ahead_s, self.reports = WriteAheadLog(path), 0.0, KIMO_AHEAD_S, []
        self.restart()

    def restart(self, boot="first", **options):
        self.meter = Meter("node-1", self.log, boot, lambda: self.now, **options)

    def observe(self, *pods, after_s=1):
        self.now += after_s
        self.meter.poll(lambda: set(pods)), self.meter.write_log()

    def fail_poll(self):
        with suppress(ZeroDivisionError):
            self.meter.poll(lambda: 1 / 0)

    def deliver(self):
        """Deliver a report and return its intervals, by a clock that agreed with the node's at first."""
        self.meter.deliver(
            lambda report: self.reports.append(report) or Receipt(*[self.now + self.ahead_s] * 2)
        )
        spans = (
            (each.since - KIMO_AHEAD_S, each.until - KIMO_AHEAD_S) for each in self.reports[-1].intervals
        )
        return sorted((round(since), round(until)) for since, until in spans)


@pytest.fixture
def harness(tmp_path):
    (made := MeterHarness(tmp_path / "node-1.log")).deliver()
    return made


def test_a_truncated_log_keeps_its_whole_records_and_accepts_appends(tmp_path):
    log, records = WriteAheadLog(tmp_path / "log"), [b"[1]", b'["two"]', b"[3]"]
    log.replace(records)
    whole = log.path.read_bytes()

    for length in range(len(whole)):
        for junk in (b"", bytes(9)):
            log.path.write_bytes(whole[:length] + junk), log.append(b"[4]")
            *kept, last = log.read()
            assert (kept, last) == (records[: len(kept)], b"[4]")
            assert len(kept) >= whole[:length].count(b"\n") - 1


def test_a_corrupt_record_is_skipped_and_a_newer_format_is_rejected(tmp_path):
    log = WriteAheadLog(tmp_path / "log")
    log.path.write_bytes(b"kimo-meter-log 1\n4c2f32b8 [1]\n4c2f32b8 [7]\n4c2f32b8 [1]")
    assert log.read() == [b"[1]", b"[1]"]

    log.path.write_bytes(b"kimo-meter-log 2\n")
    with pytest.raises(SystemExit, match="later Kimo"):
        log.read()


def test_a_record_of_format_1_is_read(harness):
    pod = b'"pod":{"process":"uid/0","owner_id":"ses-1","generation":1}'
    times = b'"offset":{"at":0,"least":1000000,"most":1000000},"since":3,"until":9,"has_ended":false'
    (
        harness.log.replace(
            [b'{"boot":"earlier","offset":null,"runs":[{"id":"a","boot":"earlier",%s,%s}]}' % (pod, times)]
        ),
        harness.restart(),
    )

    assert harness.deliver() == [(3, 9)]


def test_usage_is_synced_before_sending_and_removed_once_acknowledged(harness, monkeypatch):
    harness.observe(POD), harness.observe(POD), harness.meter.poll(set)
    steps, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: steps.append("sync") or fsync(descriptor))

    with pytest.raises(ZeroDivisionError):
        harness.meter.deliver(lambda _: steps.append("send") or 1 / 0)
    assert steps == ["sync", "send"]

    harness.restart()
    assert (harness.deliver(), b"ses-1" in harness.log.path.read_bytes(), harness.deliver()) == (
        [(1, 2)],
        False,
        [],
    )


def test_the_log_stays_small_while_kimo_is_unreachable(harness, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for _ in range(1000):
        harness.observe(POD)

    assert len(harness.log.read()) <= meter_module.MAX_APPENDED_RECORDS + 1
    assert (harness.restart(), harness.deliver()) == (None, [(1, 1000)])


def test_a_long_backlog_goes_in_several_reports(harness, monkeypatch):
    monkeypatch.setattr(meter_module, "MAX_INTERVALS", 2)
    pods = [RunningCommand(str(number), f"ses-{number}", 1) for number in range(5)]
    harness.observe(*pods), harness.observe(*pods)

    for _ in range(3):
        harness.deliver()

    assert len({each.subject for report in harness.reports for each in report.intervals}) == 5


def test_meter_downtime_is_counted_only_if_the_same_process_still_runs(harness):
    harness.observe(POD), harness.restart(), harness.fail_poll(), harness.observe(POD, after_s=30)
    harness.restart(), harness.observe(RunningCommand("uid/1", "ses-1", 1), after_s=30)

    assert harness.deliver() == [(1, 31), (61, 61)]


def test_a_meter_off_the_node_bridges_no_gap(harness):
    harness.restart(is_on_node=False), harness.deliver()
    (
        harness.observe(POD),
        harness.observe(POD),
        harness.fail_poll(),
        harness.observe(POD),
        harness.observe(POD, after_s=30),
    )

    assert harness.deliver() == [(1, 2), (3, 3), (33, 33)]


def test_a_failed_poll_is_flagged_in_the_report(harness):
    harness.observe(), harness.deliver(), harness.fail_poll(), harness.deliver()

    assert [each.last_poll_worked for each in harness.reports[-2:]] == [True, False]


def test_a_machine_that_slept_is_not_charged_for_its_sleep(harness):
    harness.observe(POD), harness.observe(POD, after_s=9)
    harness.ahead_s += 3600

    assert harness.deliver() == [(1, 10)]
    harness.observe(POD), harness.observe(POD, after_s=5)
    assert harness.deliver() == [(1, 10), (3611, 3616)]


def test_usage_before_the_first_clock_sync_is_reported_unless_the_node_rebooted(tmp_path):
    for boot, placed in [("first", [(1, 2)]), ("second", [])]:
        harness = MeterHarness(tmp_path / boot)
        harness.observe(POD), harness.observe(POD), harness.observe(), harness.restart(boot)

        assert (harness.deliver(), harness.deliver()) == ([], placed)


def test_an_idle_meter_keeps_its_clock_offset_across_a_restart(harness):
    harness.restart(), harness.observe(POD), harness.observe(POD, after_s=599), harness.restart("second")

    assert harness.deliver() == [(1, 600)]


def test_small_clock_skew_between_replicas_does_not_split_an_interval(harness):
    for number in range(20):
        harness.ahead_s = KIMO_AHEAD_S + number % 2 * 0.3
        harness.observe(POD), harness.deliver()

    assert harness.deliver() == [(1, 20)]


def test_a_disk_that_cannot_be_written_stops_no_report(harness, caplog):
    harness.log.path = harness.log.path / "no-such-folder" / "log"
    harness.observe(POD), harness.observe(POD)

    assert (harness.deliver(), "cannot be written" in caplog.text) == ([(1, 2)], True)


def test_a_poll_does_not_wait_for_the_disk(harness, monkeypatch):
    harness.observe(POD)
    harness.now += 5
    monkeypatch.setattr(harness.log, "replace", lambda _: harness.meter.poll(lambda: {POD}))

    assert (harness.deliver(), harness.deliver()) == ([(1, 1)], [(1, 6)])
