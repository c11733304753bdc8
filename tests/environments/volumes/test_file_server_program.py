"""The program of a volume's file server, run as a plain process."""

import asyncio
import json
import subprocess
import sys

import pytest

from environments.controller.guests import retry_until_listening
from environments.guest.channel import Unreachable
from environments.guest.client import Guest, Location
from tests.support.waiting import ROOT, eventually, free_port

PROGRAM = "from environments.guest.program import draining, helper; draining.MAX_DRAIN_S = 0.3; helper.main()"


@pytest.fixture
def volume(tmp_path):
    (folder := tmp_path / "workspace/volume").mkdir(parents=True)
    (folder / "file").write_bytes(b"old" * 2**20)
    return folder


@pytest.fixture
def server(tmp_path, volume):
    """Yield the process and its client. The volume is inside its workspace."""
    (tmp_path / "token").write_text("secret")
    env = {"FILES": str(tmp_path), "HOST": "127.0.0.1", "PORT": str(port := free_port())}
    env |= {"WORKSPACE": str(volume.parent), "DATA": str(volume)}
    env["KIMO_MOUNTS"] = json.dumps({"DATA": {"size_mib": 1024, "paths": []}})
    with subprocess.Popen([sys.executable, "-c", PROGRAM], env=env, cwd=ROOT) as process:
        try:
            guest = Guest("127.0.0.1", port, "secret")
            asyncio.run(retry_until_listening(guest.hello, 30))
            yield process, guest
        finally:
            process.kill()


def test_a_volume_does_not_count_towards_the_workspace_that_it_is_in(server, volume):
    (volume.parent / "own").write_bytes(b"x" * 2**20)
    assert 2**20 <= asyncio.run(server[1].measure({"": 2**30}))[""] < 2 * 2**20


def test_an_upload_that_outlasts_the_drain_fails_and_leaves_nothing(server, volume):
    process, guest = server

    async def stalling():
        yield b"new"
        process.terminate()
        await asyncio.to_thread(eventually, lambda: process.poll() is not None)
        yield b"late"

    with pytest.raises(Unreachable):
        asyncio.run(guest.put_file(Location("DATA", "file"), stalling(), None))
    assert {each.name: each.read_bytes()[:3] for each in volume.iterdir()} == {"file": b"old"}
