"""A tree from a workload is untrusted: it is checked when it arrives, and restored within its folder."""

import pytest

from environments.guest.replies import TreeEntry, TreePart
from environments.snapshots import trees
from kimo.core.errors import KimoError
from tests.environments.snapshots.folders import (
    restore_and_describe,
    snapshot_folder,
)


def test_a_restore_keeps_existing_files_and_follows_no_symlink(api, tmp_path):
    (folder := tmp_path / "first").mkdir()
    (folder / "data").write_text("from the snapshot")
    (outside := tmp_path / "outside").mkdir()
    (folder / "a").symlink_to(outside), (folder / "b").mkdir(), (folder / "b/file").touch()
    (copy := tmp_path / "copy").mkdir()
    (copy / "a").mkdir(), (copy / "b").symlink_to(outside), (copy / "data").write_text("the flag")
    found = restore_and_describe(snapshot_folder(api, folder), copy)
    assert (found[b"data"][2], found[b"a"][0][0], list(outside.iterdir())) == (b"the flag", "d", [])


def entry(name, type="file", depth=0, size=0, target="", link_number=0):
    return TreeEntry(depth, name, type, 0o644, 0, size, target, link_number)


@pytest.mark.parametrize(
    ("entries", "data", "cause"),
    [
        ([entry("..", "folder")], b"", "no folder can have"),
        ([entry("a%2Fb")], b"", "no folder can have"),
        ([entry("a%00")], b"", "no folder can have"),
        ([entry("")], b"", "no folder can have"),
        ([entry("a", "link", target="/etc"), entry("passwd", depth=1)], b"", "no folder can have"),
        ([entry("a", "link", target="/etc"), entry("%61", "folder")], b"", "no folder can have"),
        ([entry("a", "link")], b"", "no folder can have"),
        ([entry("a", "twin", link_number=1)], b"", "no folder can have"),
        ([entry("a", "folder", size=1)], b"x", "no folder can have"),
        ([entry("a", size=1)], b"xy", "not those that it announced"),
        ([entry("a", size=2)], b"x", "not those that it announced"),
        ([entry("a", size=2**40)], b"", "larger than the limit"),
        ([entry(name) for name in "abcd"], b"", "more than 3 files"),
    ],
)
def test_invalid_tree_frames_are_rejected(entries, data, cause, monkeypatch):
    monkeypatch.setattr(trees, "MAX_ENTRIES", 3)
    with pytest.raises(KimoError, match=cause):
        trees.TreeValidator(2**20).check_frame(TreePart(entries, is_last=True), data)
