"""Tests of the block store on real storage, with folders in place of pods."""

import os
import random
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
from django.core.files.storage import default_storage
from django.db import transaction
from hypothesis import HealthCheck, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from billing.meters import SNAPSHOT
from billing.models import BillingInterval, Usage
from environments.guest.program.wire import CallError
from environments.snapshots import block_index, blocks, lifecycle, reconciler
from environments.snapshots.models import Block, Snapshot, Use
from kimo import config
from kimo.core.scheduling.concurrency import ConcurrencyLimit, ConcurrencyLimitReached
from kimo.core.scheduling.leases import LeaseLost
from kimo.core.storage import objects, spool
from tests.environments.snapshots.folders import (
    advance_and_reload,
    capture_folder,
    charged_bytes,
    describe_folder,
    restore_and_describe,
    snapshot_folder,
    stored_objects,
)
from tests.support.runtimes import advance_snapshot, run_billing
from tests.support.s3 import s3_server
from tests.support.waiting import later, run_concurrently


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Shrink blocks and batches, so that a few kilobytes make many blocks and several batches."""
    monkeypatch.setattr(blocks, "CHUNK_SIZES", {"avg_size": 2048, "min_size": 512, "max_size": 8192})
    monkeypatch.setattr(blocks, "WRITE_BATCH_SIZE", 4)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "first").mkdir()
    (tmp_path / "first/data").write_bytes(random.Random(1).randbytes(60_000))
    return tmp_path / "first"


def delete(snapshot):
    lifecycle.delete(Snapshot.objects.get(pk=snapshot.pk), actor="test")
    return advance_and_reload(snapshot)


def assert_storage_matches_billing():
    assert stored_objects() == {block.key: block.stored_bytes for block in Block.objects.all()}
    assert charged_bytes() == sum(stored_objects().values())
    assert not Block.objects.exclude(payer__state="ready").exists()
    billed = dict(
        BillingInterval.objects.filter(ended_at=None, meter=SNAPSHOT).values_list("subject", "size_bytes")
    )
    assert billed == {each.pk: each.billed_bytes for each in Snapshot.objects.filter(state="ready")}


def failing_puts(patch, after, error):
    """Make `objects.put` raise `error` after `after` calls. A failing call leaves a partial object."""
    put, calls = objects.put, iter(range(10**6))

    def flaky(key, content):
        is_fine = next(calls) < after
        put(key, content if is_fine else content[:5])
        if not is_fine:
            raise error

    patch.setattr(objects, "put", flaky)


names = st.binary(min_size=1, max_size=12).filter(lambda name: not {*b"/\0"} & {*name} and name.strip(b"."))
# Contents are made of a few pieces, so that files and snapshots have much in common.
contents = st.lists(st.integers(0, 5), max_size=4).map(
    lambda seeds: b"".join(random.Random(n).randbytes(3000 * n) for n in seeds)
)
modes = st.sampled_from([0o644, 0o755, 0o400, 0o4750])
leaves = st.tuples(st.just("file"), contents, modes) | st.tuples(
    st.sampled_from(["link", "twin"]), names, modes
)
folders = st.recursive(
    st.dictionaries(names, leaves, max_size=4),
    lambda inner: st.dictionaries(names, leaves | inner, max_size=4),
    max_leaves=8,
)
steps = st.lists(
    st.tuples(st.sampled_from(["save", "save", "cut off", "delete"]), folders, st.integers(0, 7)),
    min_size=3,
    max_size=8,
)


def write_tree(tree, folder, files):
    folder.mkdir()
    for name, entry in tree.items():
        path = folder / os.fsdecode(name)
        match entry:
            case dict():
                write_tree(entry, path, files)
            case "file", content, mode:
                path.write_bytes(content), path.chmod(mode), files.append(path)
            case "twin", _, _ if files:
                path.hardlink_to(files[-1])
            case _, target, _:
                path.symlink_to(os.fsdecode(b"/nowhere/" + target))


@pytest.mark.slow
@hypothesis_settings(
    max_examples=int(os.environ.get("KIMO_TEST_EXAMPLES", 8)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(steps=steps)
def test_any_order_of_snapshots_and_deletions_keeps_restores_and_billing_correct(api, steps):
    alive = {}
    with tempfile.TemporaryDirectory() as name:
        try:
            for number, (verb, tree, choice) in enumerate(steps):
                write_tree(tree, folder := Path(name, str(number)), [])
                if verb == "delete" and alive:
                    del alive[to_delete := list(alive)[choice % len(alive)]]
                    assert delete(to_delete).state == "deleted"
                else:
                    snapshot = capture_folder(api, folder)
                    with pytest.MonkeyPatch.context() as patch:
                        failing_puts(
                            patch, choice if verb == "cut off" else 10**6, objects.StorageError("Cut")
                        )
                        advance_and_reload(snapshot)
                    alive[advance_and_reload(snapshot)] = describe_folder(folder)
                assert_storage_matches_billing()
                for snapshot, expected in alive.items():
                    assert restore_and_describe(snapshot, Path(name, f"{number}-{snapshot.pk}")) == expected
        finally:
            for snapshot in Snapshot.objects.filter(state="ready"):
                delete(snapshot)
    assert (stored_objects(), Block.objects.count(), Use.objects.count()) == ({}, 0, 0)


def test_bytes_put_in_the_middle_of_a_file_cost_only_the_blocks_around_them(api, folder):
    first, content = snapshot_folder(api, folder), (folder / "data").read_bytes()
    (folder / "data").write_bytes(content[:30_000] + b"shifted" + content[30_000:])
    second = snapshot_folder(api, folder)
    assert second.billed_bytes < first.billed_bytes / 4 < second.shared_bytes
    delete(first)
    second = Snapshot.objects.get(pk=second.pk)
    assert (second.billed_bytes, second.shared_bytes) == (second.stored_bytes, 0)
    assert_storage_matches_billing()
    run_billing()
    assert [each["meter"] for each in api.all("usage", subject=second.pk)] == [SNAPSHOT]
    assert Usage.objects.filter(subject=second.pk).latest("started_at").size_bytes == second.stored_bytes


def test_organizations_share_no_block(api, other_org_api, folder):
    ours, theirs = snapshot_folder(api, folder), snapshot_folder(other_org_api, folder)
    assert ours.billed_bytes == theirs.billed_bytes == sum(stored_objects().values()) / 2


@pytest.mark.parametrize("damage", ["flipped", "cut", "swapped", "missing"])
def test_a_damaged_block_fails_a_restore_and_is_repaired_by_the_next_snapshot(api, folder, tmp_path, damage):
    snapshot = snapshot_folder(api, folder)
    block = snapshot.uses.get(stream="content", position=5).block
    packed, other = objects.get(block.key), blocks.zstandard.compress(os.urandom(block.length))
    objects.put(
        block.key,
        {"flipped": packed[:-9] + bytes([packed[-9] ^ 1]) + packed[-8:], "cut": packed[:3]}.get(
            damage, other
        ),
    )
    if damage == "missing":
        objects.delete(block.key)
    with pytest.raises(CallError, match=f"{snapshot.pk} is damaged: block {block.digest[:16]}"):
        restore_and_describe(snapshot, tmp_path / "copy")
    assert not (tmp_path / "copy/data").exists()
    snapshot_folder(api, folder)
    assert restore_and_describe(snapshot, tmp_path / "copy") == describe_folder(folder)
    assert_storage_matches_billing()


def test_a_killed_upload_resumes_and_writes_nothing_twice(api, folder, tmp_path, monkeypatch):
    snapshot = capture_folder(api, folder)
    with monkeypatch.context() as patch:
        failing_puts(patch, 13, Killed())
        with pytest.raises(Killed):
            advance_and_reload(snapshot)
    kept = {block.key for block in Block.objects.filter(state="stored")}
    assert kept
    assert Block.objects.filter(state="writing").exists()
    assert restore_and_describe(advance_and_reload(snapshot), tmp_path / "copy") == describe_folder(folder)
    assert kept < set(stored_objects())
    assert_storage_matches_billing()


@pytest.mark.parametrize(
    ("problem", "cause"), [("storage", "No space"), ("lost", "is lost"), ("changed", "was damaged")]
)
def test_an_upload_that_cannot_go_on_ends_in_error_and_leaves_nothing(
    api, folder, monkeypatch, settings, problem, cause
):
    snapshot = capture_folder(api, folder)
    with monkeypatch.context() as patch:
        failing_puts(patch, 13, objects.StorageError("No space"))
        assert advance_and_reload(snapshot).state == "uploading"
        if problem != "storage":
            patch.undo()
            spooled = spool.path(snapshot.pk, snapshot.spooled["folder"])
            shutil.rmtree(spooled) if problem == "lost" else os.truncate(spooled / "content", 50_000)
            advance_and_reload(snapshot)
        with later(700):
            snapshot = advance_and_reload(snapshot)
    assert (snapshot.state, snapshot.due_at) == ("error", None)
    assert cause in snapshot.reason
    assert (stored_objects(), Block.objects.count(), list(settings.SPOOL.iterdir())) == ({}, 0, [])


def test_an_upload_that_makes_progress_between_outages_is_not_abandoned(api, folder, monkeypatch):
    snapshot = capture_folder(api, folder)
    for hours in range(3):
        with monkeypatch.context() as patch, later(hours * 3600):
            failing_puts(patch, 6, objects.StorageError("Slow down"))
            assert advance_and_reload(snapshot).state == "uploading"
    assert advance_and_reload(snapshot).state == "ready"


def test_a_porter_without_the_capture_leaves_the_upload_to_the_porter_that_has_it(
    api, folder, settings, tmp_path
):
    snapshot, ours = capture_folder(api, folder), settings.SPOOL
    for minutes, settings.SPOOL in enumerate([tmp_path, ours, tmp_path, ours, tmp_path]):
        with later(minutes * 60), pytest.MonkeyPatch.context() as patch:
            patch.setattr(reconciler, "uploads", ConcurrencyLimit(0, each=0))
            assert advance_and_reload(snapshot).state == "uploading"
    settings.SPOOL = ours
    assert advance_and_reload(snapshot).state == "ready"


def test_one_tenant_cannot_take_every_slot(monkeypatch):
    monkeypatch.setattr("kimo.core.scheduling.concurrency.SLOT_WAIT_S", 0)
    slots = ConcurrencyLimit(2, each=1)
    with slots.acquire("a"):
        with pytest.raises(ConcurrencyLimitReached), slots.acquire("a"):
            pass
        with slots.acquire("b"), pytest.raises(ConcurrencyLimitReached), slots.acquire("c"):
            pass


def test_an_abandoned_upload_deletes_the_blocks_that_it_wrote_late(api, folder, monkeypatch):
    snapshot, add_chunks = capture_folder(api, folder), block_index.add_chunks

    def stall(*arguments):
        new = add_chunks(*arguments)
        monkeypatch.undo()
        with later(7 * 3600):
            assert advance_and_reload(snapshot).state == "error"
        return new

    monkeypatch.setattr(block_index, "add_chunks", stall)
    advance_and_reload(snapshot)
    assert (stored_objects(), Block.objects.count()) == ({}, 0)


def test_a_porter_that_has_lost_its_lease_writes_nothing(api, folder):
    snapshot = capture_folder(api, folder)
    assert snapshot.take_lease()
    assert advance_and_reload(snapshot).state == "uploading"
    with later(11):
        assert Snapshot.objects.get().take_lease()
    with pytest.raises(LeaseLost):
        block_index.abandon_unconfirmed(snapshot)


def test_a_deletion_keeps_the_blocks_that_an_upload_relies_on(api, folder, tmp_path, monkeypatch):
    parent, child, add_chunks = (
        snapshot_folder(api, folder),
        capture_folder(api, folder),
        block_index.add_chunks,
    )

    def delete_midway(snapshot, stream, first, chunks):
        if first == 8:
            assert delete(parent).state == "deleted"
        return add_chunks(snapshot, stream, first, chunks)

    monkeypatch.setattr(block_index, "add_chunks", delete_midway)
    assert restore_and_describe(advance_and_reload(child), tmp_path / "copy") == describe_folder(folder)
    assert Snapshot.objects.get(pk=parent.pk).state == "deleted"
    assert_storage_matches_billing()


def test_concurrent_uploads_and_deletions_of_the_same_blocks_stay_consistent(
    api, folder, tmp_path, monkeypatch
):
    for work in ("uploads", "removals"):  # This simulates several porters.
        monkeypatch.setattr(reconciler, work, ConcurrencyLimit(4, each=4))
    old = [snapshot_folder(api, folder)]
    for round in range(6):
        new = [capture_folder(api, folder) for _ in range(2)]
        for snapshot in old:
            lifecycle.delete(Snapshot.objects.get(pk=snapshot.pk), actor="test")
        assert run_concurrently(*(lambda each=each: advance_snapshot(each.pk) for each in old + new)) == [
            None
        ] * len(old + new)
        for snapshot in (old := new):
            assert restore_and_describe(snapshot, tmp_path / f"{round}-{snapshot.pk}") == describe_folder(
                folder
            )
        assert_storage_matches_billing()


def test_a_deletion_waits_for_a_restore(api, folder, tmp_path):
    snapshot = snapshot_folder(api, folder)
    with transaction.atomic():
        lifecycle.add_hold(snapshot, "ses-y")
    assert delete(snapshot).state == "deleting"
    assert restore_and_describe(snapshot, tmp_path / "copy") == describe_folder(folder)
    lifecycle.remove_hold("ses-y")
    assert (advance_and_reload(snapshot).state, stored_objects()) == ("deleted", {})


def test_format_1_can_still_be_read(api, tmp_path):
    """Stored snapshots are made of such lines, and of plain zstd frames under these keys."""
    snapshot, lines = (
        capture_folder(api, tmp_path),
        b'[0,"d","folder",493,5,0,"",0]\n[1,"a%20b","file",420,7,2,"",0]\n',
    )
    for stream, content in (("entries", lines), ("content", b"hi")):
        digest = blocks.hashlib.sha256(content).hexdigest()
        block = snapshot.blocks.create(organization=snapshot.organization, digest=digest, length=len(content))
        snapshot.uses.create(stream=stream, position=0, block=block)
        key = f"blocks/v1/{snapshot.organization_id}/{digest[:2]}/{digest}-{block.pk}"
        objects.put(key, blocks.zstandard.compress(content))
    snapshot.update_if_current(state="ready")
    assert restore_and_describe(snapshot, tmp_path / "copy")[b"d/a b"][:3] == (
        stat.filemode(0o100644),
        7,
        b"hi",
    )


@pytest.mark.slow
def test_the_block_store_works_on_s3(api, folder, tmp_path, settings, monkeypatch):
    def connect(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        settings.STORAGES = settings.STORAGES | {"default": config.object_storage()}

    (tmp_path / "s3").mkdir()
    with s3_server(tmp_path / "s3") as variables:
        connect(**variables | {"AWS_SECRET_ACCESS_KEY": "wrong"})
        first = advance_and_reload(capture_folder(api, folder))
        assert (first.state, first.reason) == (
            "uploading",
            "Object storage cannot be written: SignatureDoesNotMatch",
        )
        connect(**variables)
        first = advance_and_reload(first)
        (folder / "more").write_bytes(os.urandom(9000))
        second = snapshot_folder(api, folder)
        assert type(default_storage._wrapped).__name__ == "BucketStorage"
        assert 0 < second.billed_bytes < first.billed_bytes
        delete(first), assert_storage_matches_billing()
        assert restore_and_describe(second, tmp_path / "copy") == describe_folder(folder)
        connect(**variables | {"KIMO_OBJECTS": "s3://mistyped/kimo"})
        with pytest.raises(objects.StorageError, match="NoSuchBucket"):  # This does not damage the block.
            objects.get(second.uses.last().block.key)
        connect(**variables, AWS_REGION="eu-north-1")
        assert default_storage.connection.meta.client.meta.region_name == "eu-north-1"
        objects.delete(second.uses.last().block.key)
        with pytest.raises(CallError, match="missing from object storage"):
            restore_and_describe(second, tmp_path / "other")
        delete(second)
        assert stored_objects() == {}
        objects.put("runs/v1/run-a/stdout-0", b"output"), objects.put("runs/v1/run-ab/stdout-0", b"other")
        objects.delete_folder("runs/v1/run-a")
        assert stored_objects("runs") == {"runs/v1/run-ab/stdout-0": 5}
