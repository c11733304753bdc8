"""Tests of the parts of the disk monitor that need no node."""

from pathlib import Path

from environments.runtime.local import disks, overage
from tests.support.waiting import later


def test_a_folder_inside_another_has_its_own_size(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    (inner / "file").write_bytes(b"x" * 2**20)
    for order in ([tmp_path, inner], [inner, tmp_path]):
        assert {folder: size // 2**20 for folder, size in disks.used_bytes(order).items()} == {
            tmp_path: 1,
            inner: 1,
        }


def test_a_folder_that_keeps_growing_past_its_limit_is_refused_only_for_a_while():
    tracker, growing, cleaned, large = (
        overage.OverageTracker(),
        Path("growing"),
        Path("cleaned"),
        Path("large"),
    )
    for gib in (5, 7):
        for folder in (growing, cleaned):
            tracker.record(folder, gib * 2**30, is_over=True)
        tracker.record(large, 100 * 2**30, is_over=True)
    tracker.record(cleaned, 0, is_over=False)
    assert (tracker.blocking_error([large, growing]), tracker.blocking_error([large, cleaned])) == (
        overage.OVERAGE_ERROR,
        "",
    )
    with later(overage.PERIOD_S + 1):
        assert tracker.blocking_error([growing]) == ""
