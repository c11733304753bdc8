"""The meter by itself, with its clock and Kimo's in the test's hands."""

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


class Bench:
    def __init__(self, path):
        self.log, self.now, self.ahead_s, self.heard = WriteAheadLog(path), 0.0, KIMO_AHEAD_S, []
        self.restart()

    def restart(self, boot="first", **options):
        self.meter = Meter("node-1", self.log, boot, lambda: self.now, **options)

    def see(self, *pods, after_s=1):
        self.now += after_s
        self.meter.poll(lambda: set(pods)), self.meter.write_log()

    def blink(self):
        with suppress(ZeroDivisionError):
            self.meter.poll(lambda: 1 / 0)

    def deliver(self):
        """Returns the times in its report, by a clock that agreed with the node's at the start."""
        self.meter.deliver(
            lambda report: self.heard.append(report) or Receipt(*[self.now + self.ahead_s] * 2)
        )
        spans = ((each.since - KIMO_AHEAD_S, each.until - KIMO_AHEAD_S) for each in self.heard[-1].sightings)
        return sorted((round(since), round(until)) for since, until in spans)


@pytest.fixture
def bench(tmp_path):
    (made := Bench(tmp_path / "node-1.log")).deliver()
    return made


def test_a_log_that_is_cut_anywhere_keeps_each_whole_record_and_takes_more(tmp_path):
    log, records = WriteAheadLog(tmp_path / "log"), [b"[1]", b'["two"]', b"[3]"]
    log.replace(records)
    whole = log.path.read_bytes()

    for length in range(len(whole)):
        for junk in (b"", bytes(9)):
            log.path.write_bytes(whole[:length] + junk), log.append(b"[4]")
            *kept, last = log.read()
            assert (kept, last) == (records[: len(kept)], b"[4]")
            assert len(kept) >= whole[:length].count(b"\n") - 1


def test_a_damaged_record_costs_no_other_and_a_later_format_is_refused(tmp_path):
    log = WriteAheadLog(tmp_path / "log")
    log.path.write_bytes(b"kimo-meter-log 1\n4c2f32b8 [1]\n4c2f32b8 [7]\n4c2f32b8 [1]")
    assert log.read() == [b"[1]", b"[1]"]

    log.path.write_bytes(b"kimo-meter-log 2\n")
    with pytest.raises(SystemExit, match="later Kimo"):
        log.read()


def test_a_record_of_format_1_is_read(bench):
    pod = b'"pod":{"process":"uid/0","owner_id":"ses-1","generation":1}'
    times = b'"offset":{"at":0,"least":1000000,"most":1000000},"since":3,"until":9,"has_ended":false'
    (
        bench.log.replace(
            [b'{"boot":"earlier","offset":null,"runs":[{"id":"a","boot":"earlier",%s,%s}]}' % (pod, times)]
        ),
        bench.restart(),
    )

    assert bench.deliver() == [(3, 9)]


def test_it_is_on_the_disk_before_it_is_sent_and_leaves_once_acknowledged(bench, monkeypatch):
    bench.see(POD), bench.see(POD), bench.meter.poll(set)
    steps, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: steps.append("sync") or fsync(descriptor))

    with pytest.raises(ZeroDivisionError):
        bench.meter.deliver(lambda _: steps.append("send") or 1 / 0)
    assert steps == ["sync", "send"]

    bench.restart()
    assert (bench.deliver(), b"ses-1" in bench.log.path.read_bytes(), bench.deliver()) == (
        [(1, 2)],
        False,
        [],
    )


def test_the_log_stays_small_while_kimo_is_away(bench, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for _ in range(1000):
        bench.see(POD)

    assert len(bench.log.read()) <= meter_module.MAX_APPENDED_RECORDS + 1
    assert (bench.restart(), bench.deliver()) == (None, [(1, 1000)])


def test_a_long_backlog_goes_in_several_reports(bench, monkeypatch):
    monkeypatch.setattr(meter_module, "MAX_INTERVALS", 2)
    pods = [RunningCommand(str(number), f"ses-{number}", 1) for number in range(5)]
    bench.see(*pods), bench.see(*pods)

    for _ in range(3):
        bench.deliver()

    assert len({each.subject for report in bench.heard for each in report.sightings}) == 5


def test_the_same_process_has_run_while_the_meter_was_down_and_a_restarted_one_may_not_have(bench):
    bench.see(POD), bench.restart(), bench.blink(), bench.see(POD, after_s=30)
    bench.restart(), bench.see(RunningCommand("uid/1", "ses-1", 1), after_s=30)

    assert bench.deliver() == [(1, 31), (61, 61)]


def test_from_another_machine_no_gap_is_bridged(bench):
    bench.restart(is_on_node=False), bench.deliver()
    bench.see(POD), bench.see(POD), bench.blink(), bench.see(POD), bench.see(POD, after_s=30)

    assert bench.deliver() == [(1, 2), (3, 3), (33, 33)]


def test_a_meter_that_cannot_see_says_so(bench):
    bench.see(), bench.deliver(), bench.blink(), bench.deliver()

    assert [each.can_see for each in bench.heard[-2:]] == [True, False]


def test_a_machine_that_slept_is_not_charged_for_its_sleep(bench):
    bench.see(POD), bench.see(POD, after_s=9)
    bench.ahead_s += 3600

    assert bench.deliver() == [(1, 10)]
    bench.see(POD), bench.see(POD, after_s=5)
    assert bench.deliver() == [(1, 10), (3611, 3616)]


def test_what_was_seen_before_kimo_first_answered_is_placed_unless_the_node_has_rebooted(tmp_path):
    for boot, placed in [("first", [(1, 2)]), ("second", [])]:
        bench = Bench(tmp_path / boot)
        bench.see(POD), bench.see(POD), bench.see(), bench.restart(boot)

        assert (bench.deliver(), bench.deliver()) == ([], placed)


def test_an_idle_meter_that_restarts_still_knows_the_time(bench):
    bench.restart(), bench.see(POD), bench.see(POD, after_s=599), bench.restart("second")

    assert bench.deliver() == [(1, 600)]


def test_two_copies_of_kimo_whose_clocks_differ_a_little_break_no_run(bench):
    for turn in range(20):
        bench.ahead_s = KIMO_AHEAD_S + turn % 2 * 0.3
        bench.see(POD), bench.deliver()

    assert bench.deliver() == [(1, 20)]


def test_a_disk_that_cannot_be_written_stops_no_report(bench, caplog):
    bench.log.path = bench.log.path / "no-such-folder" / "log"
    bench.see(POD), bench.see(POD)

    assert (bench.deliver(), "cannot be written" in caplog.text) == ([(1, 2)], True)


def test_a_look_does_not_wait_for_the_disk(bench, monkeypatch):
    bench.see(POD)
    bench.now += 5
    monkeypatch.setattr(bench.log, "replace", lambda _: bench.meter.poll(lambda: {POD}))

    assert (bench.deliver(), bench.deliver()) == ([(1, 1)], [(1, 6)])
