"""Volumes at paths of a user's choice, and their files with no session, by the E2B SDK and Kimo's own API."""

import asyncio
import io
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import e2b
import pytest
from e2b import AsyncVolume, Sandbox, Volume, VolumeException
from playwright.sync_api import expect as expect_page

from tests.support.api import Session, expect, status_and_code
from tests.support.browser import save_screenshot, submit_create_form
from tests.support.e2b import install_from_npm, session_of
from tests.support.needs import needs_containers, only_local
from tests.support.waiting import eventually
from tests.support.workspace_files import snapshot_files

pytestmark = needs_containers


def paths(entries):
    return [entry.path for entry in entries]


def check_content_calls(volume):
    """Use every content call in the folder /check, and remove that."""
    with pytest.raises(e2b.NotFoundException):
        volume.make_dir("/check/deep")
    made = volume.make_dir("/check/deep", mode=0o750, force=True)
    assert (made.name, made.path, made.type.value, made.mode) == ("deep", "/check/deep", "directory", 0o750)
    name = "/check/deep/é & 100%.bin"
    written = volume.write_file(name, io.BytesIO(bytes(range(256)) * 2000), mode=0o600, force=False)
    assert (written.path, written.size, written.mode, written.uid) == (name, 512_000, 0o600, made.uid)
    for refused in (lambda: volume.write_file(name, "x", force=False), lambda: volume.make_dir("/check")):
        with pytest.raises(VolumeException, match="already exists"):
            refused()
    assert b"".join(volume.read_file(name, format="stream")) == bytes(range(256)) * 2000
    assert (volume.write_file(name, "new").mode, volume.read_file(name)) == (0o600, "new")
    assert volume.update_metadata(name, mode=0o755).mode == volume.get_info(name).mode == 0o755
    assert paths(volume.list("/check", depth=2)) == [*paths(volume.list("/check")), name] == [made.path, name]
    for path, problem in (("/", "itself"), ("/../workspace", "cannot contain")):
        with pytest.raises(VolumeException, match=problem):
            volume.remove(path)
    volume.remove("/check")
    assert not volume.exists("/check")


def test_files_go_from_a_volume_to_sandboxes_and_back(stack, agent_api):
    api = agent_api
    data, cache = Volume.create("data"), Volume.create("cache")
    assert [(each.name, each.volume_id) for each in Volume.list()] == [
        (each.name, each.volume_id) for each in (data, cache)
    ]
    check_content_calls(data)

    # This upload is under way at the file server when a sandbox takes the volume.
    mounts, may_finish = {"/home/user/in/data": data, "/mnt/cache": "cache"}, threading.Event()

    def slow_body():
        yield b"first "
        may_finish.wait(60)
        yield b"second"

    with ThreadPoolExecutor(2) as pool:
        upload = pool.submit(api.put, "volumes/data/files/slow/file", content=slow_body())
        eventually(lambda: data.exists("/slow"))
        creation = pool.submit(Sandbox.create, volume_mounts=mounts)
        eventually(lambda: api.read("volumes/data")["state"] == "attached")
        eventually(lambda: any(pod["terminating_since"] for pod in helper_pods(api, data)))
        may_finish.set()
        assert expect(upload.result(), 200)["size"] == 12
        sandbox = creation.result()
    run, session = sandbox.commands.run, session_of(api, sandbox)
    assert sandbox.get_info().volume_mounts == [
        {"name": "data", "path": "/home/user/in/data"},
        {"name": "cache", "path": "/mnt/cache"},
    ]
    assert run("cat in/data/slow/file /workspace/in/data/slow/file").stdout == "first second" * 2
    run("echo more >>in/data/slow/file; echo cached >/mnt/cache/a; echo own >in/beside")
    run("ln -s /workspace/in/beside in/data/link")

    assert (cache.read_file("/a"), data.get_info("/link").target) == ("cached\n", "/workspace/in/beside")
    with pytest.raises(VolumeException, match="leads out of the volume"):
        data.read_file("/link")
    check_content_calls(data)
    assert not helper_pods(api, data)
    assert snapshot_files(session.snapshot().becomes("ready")) == {"in/beside": b"own\n"}
    for refused in (
        lambda: Sandbox.create(volume_mounts={"/a": data}),
        lambda: Volume.destroy(data.volume_id),
    ):
        with pytest.raises(Exception, match=f"sandbox {sandbox.sandbox_id} has the volume data"):
            refused()

    sandbox.pause()
    data.write_file("/paused", "while paused\n")
    sandbox.connect()
    expect(api.delete(session.path, params={"final_snapshot": True}), 200)
    sandbox = Sandbox.connect(sandbox.sandbox_id)
    kept = sandbox.commands.run("cat in/data/slow/file in/data/paused in/beside /mnt/cache/a").stdout
    assert kept == "first secondmore\nwhile paused\nown\ncached\n"

    api.delete(f"sessions/{api.read('volumes/data')['session_id']}")  # Unlike kill(), this does not wait.
    sandbox = Sandbox.create(volume_mounts={"/volume": data})
    assert sandbox.commands.run("cat $VOLUME/paused").stdout == "while paused\n"
    sandbox.kill()

    async def read_asynchronously():
        return await (await AsyncVolume.connect(cache.volume_id)).read_file("/a")

    assert asyncio.run(read_asynchronously()) == api.get("volumes/cache/files/a").text == "cached\n"
    assert [Volume.destroy(each.volume_id) for each in (data, cache, cache)] == [True, True, False]
    eventually(lambda: not (stack.leftovers(data.volume_id) or stack.leftovers(cache.volume_id)))


def helper_pods(api, volume):
    return api.all("pods", owner=volume.volume_id, helpers=True)


@only_local
@pytest.mark.usefixtures("many_users")
def test_a_volume_has_owners_a_size_and_tokens_of_its_own(stack, agent_api):
    api = agent_api
    volume, other = Volume.create("data"), Volume.create("other")
    entry = volume.write_file("/a", "text", uid=1001, gid=1002, mode=0o640)
    assert (entry.uid, entry.gid, entry.mode, volume.get_info("/").uid) == (1001, 1002, 0o640, 1000)

    sandbox = Sandbox.create(volume_mounts={"/mnt/data": volume})
    assert volume.update_metadata("/a", uid=1000).uid == 1000
    sandbox.commands.run("fallocate -l 1020M /mnt/data/large")
    for _ in ("in the sandbox", "in the file server"):
        with pytest.raises(VolumeException, match="The volume is full"):
            volume.write_file("/a", bytes(8 * 2**20))
        assert (paths(volume.list("/")), volume.read_file("/a")) == (["/a", "/large"], "text")
        sandbox.kill()
    assert session_of(api, sandbox)["state_reason"] == "client_delete"
    volume.remove("/large")
    assert volume.write_file("/a", bytes(8 * 2**20)).size == 8 * 2**20

    second = api.with_new_key()
    token = Volume.get_info(volume.volume_id, api_key=second.key).token
    assert volume.exists("/a", token=token)
    expect(api.delete(f"keys/{second.key_id}"), 200)
    for wrong in (token, other.token, api.key):
        with pytest.raises(e2b.AuthenticationException):
            volume.exists("/a", token=wrong)
    assert Volume.get_info(volume.volume_id).domain.endswith(".invalid")


@only_local
def test_the_javascript_sdk_uses_a_volume(agent_api):
    variables = os.environ | {"NODE_PATH": str(install_from_npm("e2b@2.68.0") / "node_modules")}
    program = Path(__file__).with_name("e2b_programs") / "volumes.cjs"
    assert subprocess.check_output(["node", program], env=variables, text=True).splitlines() == [
        *('[{"name":"js","path":"/mnt/data"}]', "written appended", "600 true directory", "false true")
    ]


def test_a_volume_is_not_mounted_over_a_link_in_the_workspace(stack):
    volume, first = stack.api.volume().becomes("available"), stack.session()
    first.output("ln -s /kimo data")
    body = {"snapshot_id": first.snapshot().becomes("ready").id}
    session = stack.api.session(**body, volume_mounts={"/workspace/data/guest": volume.id})
    assert "/workspace/data is not a folder" in session.becomes("failed")["state_detail"]
    volume.becomes("available")


@only_local
def test_the_console_mounts_volumes_and_shows_their_files(stack, page, console):
    volume = stack.api.volume(name="shown").becomes("available")
    console(f"volumes/volume/{volume.id}/change/")
    page.get_by_role("link", name="Files", exact=True).click()
    page.locator("#upload").set_input_files(
        {"name": "<b>a.txt", "mimeType": "text/plain", "buffer": b"typed"}
    )
    with page.expect_download() as download:
        page.get_by_role("link", name="<b>a.txt").click()
    assert download.value.path().read_text() == "typed"
    save_screenshot(page, "volume-files")

    console("sandboxes/session/add/")
    submit_create_form(page, volume_mounts="/mnt/shown = shown")
    expect_page(page.locator("body")).to_contain_text("shown at /mnt/shown")
    save_screenshot(page, "session-with-volumes")
    (session,) = stack.api.all("sessions", volume_id=volume.id)
    assert Session(stack.api, session).output("cat /mnt/shown/*") == "typed"
    assert status_and_code(stack.api.get(f"{volume.path}/files/missing")) == (404, "not_found")
