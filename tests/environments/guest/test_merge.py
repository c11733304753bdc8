"""Tests of the rule that merges an update into a workspace, using the helper's code on real folders."""

import itertools
import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from environments.guest.program import revisions

KILLED = 9
FILESYSTEM_AUDIT_EVENTS = {
    "open",
    "os.chmod",
    "os.link",
    "os.mkdir",
    "os.remove",
    "os.rename",
    "os.rmdir",
    "os.utime",
}
# There are so few names that files, links and folders often replace each other.
paths = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join)
trees = st.dictionaries(paths, st.sampled_from(["one", "two", "-> a", "-> /etc", "folder"]), max_size=6)
edits = st.lists(st.tuples(paths, st.sampled_from(["write", "append", "link", "delete"])), max_size=4)

kills = st.lists(st.integers(0, 50), max_size=2)


def put(root, name, content):
    """Replace whatever is at `name` with a file, a link or a folder, or with nothing if `content` is None."""
    for parent in reversed(Path(name).parents):
        if (root / parent).is_symlink() or (root / parent).is_file():
            (root / parent).unlink()
    (path := root / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
    if content == "folder":
        path.mkdir()
    elif content and content.startswith("-> "):
        path.symlink_to(content[3:])
    elif content is not None:
        path.write_text(content)


def files_in(root):
    return {
        str(path.relative_to(root)): f"-> {path.readlink()}" if path.is_symlink() else path.read_text()
        for path in root.rglob("*")
        if path.is_symlink() or path.is_file()
    }


class Workspace:
    def __init__(self, root, first):
        self.root, self.revision, self.first = Path(root), 1, first
        self.fill("1", first)

    @property
    def folder(self):
        return self.root / str(self.revision)

    def fill(self, name, tree):
        (self.root / name).mkdir(parents=True)
        for path, content in tree.items():
            put(self.root / name, path, content)
        return files_in(self.root / name)

    def stage(self, tree):
        self.fill(f"{self.revision + 1}.part/base", self.first)
        return self.fill(f"{self.revision + 1}.part/incoming", tree)

    def apply(self, replace=False):
        answers = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("REVISIONS", str(self.root)), patch.setattr(os, "sync", lambda: None)
            link = SimpleNamespace(send=answers.append)
            revisions.apply(link, self.revision, self.revision + 1, replace, is_delivery=True)
        return answers[0]["conflicts"]

    def apply_and_be_killed(self, fatal_step):
        if not (pid := os.fork()):
            steps = itertools.count()
            sys.addaudithook(
                lambda event, _: (
                    event in FILESYSTEM_AUDIT_EVENTS and next(steps) == fatal_step and os._exit(KILLED)
                )
            )
            try:
                self.apply(), os._exit(0)
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, KILLED)
        return code == KILLED

    def update(self, tree, **options):
        self.stage(tree)
        conflicts = self.apply(**options)
        self.revision += 1
        return conflicts


@settings(max_examples=150, deadline=None, database=None, derandomize=True)
@given(trees, st.lists(st.tuples(edits, trees, st.booleans(), kills), min_size=1, max_size=3))
def test_no_byte_that_the_target_wrote_is_lost_wherever_the_update_is_killed(first, rounds):
    with tempfile.TemporaryDirectory() as root:
        workspace, numbers, is_untouched = Workspace(root, first), itertools.count(), True
        last = files_in(workspace.folder)
        for changes, tree, is_copy_of_target, fatal_steps in rounds:
            for name, how in changes:
                own, is_untouched = f"own {next(numbers)}", False
                if how == "append" and not files_in(workspace.folder).get(name, "->").startswith("->"):
                    with (workspace.folder / name).open("a") as file:
                        file.write(own)
                else:
                    put(workspace.folder, name, {"link": f"-> {own}", "delete": None}.get(how, own))
            before = files_in(workspace.folder)
            wanted = workspace.stage(before | tree if is_copy_of_target else tree)
            for step in fatal_steps:
                workspace.apply_and_be_killed(step)
                assert files_in(workspace.folder) == before
            conflicts = workspace.apply()
            assert files_in(workspace.folder) == before
            workspace.revision += 1
            after = files_in(workspace.folder)

            own_files = {name: content for name, content in before.items() if "own" in content}
            assert {name: content for name, content in after.items() if "own" in content} == own_files
            for name, content in wanted.items():
                assert content in (after.get(name), last.get(name)) or name in conflicts
            assert all(
                wanted.get(name) == content for name, content in after.items() if name not in own_files
            )
            assert not is_untouched or (after, conflicts) == (wanted, [])
            last = wanted


def test_an_update_is_all_or_nothing_at_every_step(tmp_path):
    old, new = {"app": "one", "gone/x": "one", "db": "one"}, {"app": "two", "new/y": "two", "db": "two"}
    for step in itertools.count():
        workspace = Workspace(tmp_path / str(step), old)
        put(workspace.folder, "db", "rows"), workspace.stage(new)
        was_killed = workspace.apply_and_be_killed(step)
        assert files_in(workspace.folder) == old | {"db": "rows"}
        assert not (workspace.root / "2").exists() or files_in(workspace.root / "2") == new | {"db": "rows"}
        assert (workspace.apply(), files_in(workspace.root / "2")) == (["db"], new | {"db": "rows"})
        if not was_killed:
            break
    assert step > 15


def test_a_conflict_is_reported_until_it_is_resolved_and_replace_overrides_it(tmp_path):
    workspace = Workspace(tmp_path, {"settings": "one"})
    put(workspace.folder, "settings", "mine"), put(workspace.folder, "data", "mine")
    assert workspace.update({"settings": "one"}) == []
    assert workspace.update({"settings": "two"}) == workspace.update({"settings": "two"}) == ["settings"]
    put(workspace.folder, "settings", None)
    assert workspace.update({"settings": "two"}) == []
    assert files_in(workspace.folder) == {"settings": "two", "data": "mine"}
    assert workspace.update({"settings": "three"}, replace=True) == []
    assert files_in(workspace.folder) == {"settings": "three"}


def test_a_file_stays_the_targets_own_after_a_delivery_has_had_a_copy_of_it(tmp_path):
    workspace = Workspace(tmp_path, {"db": "empty"})
    put(workspace.folder, "db", "rows"), put(workspace.folder, "photo", "mine")
    own = files_in(workspace.folder)
    assert workspace.update(own) == workspace.update(own) == []
    assert (workspace.update({"db": "empty"}), files_in(workspace.folder)) == (["db", "photo"], own)


def test_the_files_of_one_database_never_come_from_two_places(tmp_path):
    first = {"db": "one", "pg/PG_VERSION": "17", "pg/table": "one", "pg/index": "one"}
    workspace = Workspace(tmp_path, first)
    put(workspace.folder, "db-wal", "rows"), put(workspace.folder, "pg/table", "rows")
    before = files_in(workspace.folder)
    assert workspace.update(first | {"db": "two", "pg/index": "two"}) == ["db", "pg/index"]
    assert files_in(workspace.folder) == before
