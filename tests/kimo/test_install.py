"""Run the README's first command in a new virtualenv, where test libraries hide no missing dependency.

tests/deploy/test_image.py tests the wheel, since the image installs it.
"""

import os
import pwd
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from kimo.stack import programs
from tests.support.namespaces import namespace
from tests.support.needs import need, needs_containers
from tests.support.receiver import Receiver
from tests.support.registry import Registry, busybox_layer
from tests.support.waiting import ROOT, eventually

PAGES = ("admin/login/", "static/kimo/live.js", "static/unfold/css/styles.css", "api/v1/schema")
CHOWN_TO_SECOND_USER = "touch file && chown 7 file && stat -c %u file"


@pytest.fixture
def fresh_stack(new_stack, package_index, tmp_path):
    """Yield an unstarted `scripts/up` in a new checkout. Root runs it as a user with no subordinate ids."""
    with ExitStack() as running:
        folder, prefix = Path(running.enter_context(tempfile.TemporaryDirectory())), []
        shutil.copytree(ROOT, folder / "checkout", ignore=shutil.ignore_patterns(".*", "__pycache__"))
        if os.geteuid() == 0:
            user, mounts = pwd.getpwnam("nobody"), running.enter_context(namespace("--mount"))
            subprocess.run(["chown", "-hR", f"{user.pw_uid}:{user.pw_gid}", folder], check=True)
            (ranges := tmp_path / "ranges").touch(0o644)
            # As on most machines, any user may open the device that pasta needs.
            mounts.run(f"""mount --bind {ranges} /etc/subuid; mount --bind {ranges} /etc/subgid
                mount -t tmpfs none /dev/net; mknod -m 666 /dev/net/tun c 10 200""")
            ids = [f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
            prefix = [*mounts.enter, "setpriv", *ids, "--pdeathsig=TERM"]
        fetched = map(programs.fetch, (f"postgresql={programs.POSTGRES_VERSION}", "valkey-server"))
        programs.fetch(*programs.CONTAINER_PACKAGES), programs.builtin_image_tools()
        registry = running.enter_context(Registry(tmp_path, is_private=False))
        settings = {
            "PATH": os.pathsep.join(map(str, [*fetched, os.defpath])),
            "HOME": str(folder),
            "KIMO_CACHE": str(programs.cache_folder()),
            "KIMO_ISOLATION": "",
            "KIMO_SOURCE_REGISTRIES": registry.host,
            "PYTHON": str(programs.fetch("python=3.13", "pip") / "python3"),
            "PIP_COMPILE": "false",  # Most of what pip installs is never imported.
        }
        stack = new_stack(folder, [*prefix, folder / "checkout/scripts/up"], {"cwd": "/"}, **settings)
        stack.image = registry.push("plain", [busybox_layer()], Env=["PATH=/bin"])
        yield stack
        assert "Traceback" not in stack.read_log()


@needs_containers
def test_scripts_up_works_in_a_fresh_checkout_for_an_ordinary_user(fresh_stack, package_index, tmp_path):
    with fresh_stack as stack:
        assert stack.summary["Isolation"].startswith("Rootless containers")
        assert "Notes" in stack.request(stack.summary["Demo"]).text
        assert [stack.http.get(f"{stack.origin}/{page}").status_code for page in PAGES] == [200] * 4
        demo = stack.api.instance(template="demo-web").becomes("Running")
        assert "The Library" in stack.request(demo).text
        with Receiver() as scoreboard:
            webhook = stack.api.create("webhooks", url=scoreboard.url)["id"]
            assert stack.api.post(f"webhooks/{webhook}:ping?wait=30").json()["state"] == "succeeded"
        rooted = {"user": 0, "flag_file": "/flag", "command": "[ $(id -u) = 0 ] && exec python3 app.py"}
        instance = stack.api.instance(rooted).becomes("Running")
        assert stack.request(instance, "/file?name=/flag").text == instance["flag"] + "\n"
        session = stack.session()
        session.do("pause"), session.do("resume")
        assert session.output("fallocate -l 1M file && echo ran >note; cat note") == "ran\n"
        if os.geteuid():
            return  # Only root can change which subordinate ids a user has.

        version = stack.api.version(image=stack.image, command="sleep 999", egress=True).becomes("ready", 60)
        environment = stack.environment(template=version["name"]).becomes("active")
        assert environment.output("id -u; mkdir /app; echo kept >note") == "0\n"
        failed = environment.run(CHOWN_TO_SECOND_USER)
        assert (failed["exit_code"], "usermod --add-subuids" in failed["detail"]) == (1, True)
        stack.stop()

        need(shutil.which("newuidmap"), "It needs newuidmap")
        (tmp_path / "ranges").write_text("nobody:200000:65536\n")
        stack.environ |= package_index.environ
        assert stack.start()["Isolation"] == "Rootless containers, each pod with its own network."
        assert environment.output(f"cat note; {CHOWN_TO_SECOND_USER}") == "kept\n7\n"
        assert (stack.home.workspaces / f"v1/{environment.id}/1/file").stat().st_uid == 200007
        base = stack.api.session(template="base").becomes("running")
        assert base.output("pip install -q greet && greet") == "hello from pip\n"
        environment.delete()
        eventually(lambda: not (stack.home.workspaces / "v1" / environment.id).exists())
