"""Each way to install, into an environment of its own: the tests' libraries would hide a missing one."""

import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from kimo.stack import programs
from tests.support.needs import need
from tests.support.receiver import Receiver
from tests.support.stack import Stack
from tests.support.waiting import ROOT


def run(*command):
    subprocess.run(command, check=True)


def assert_works(stack):
    assert "Notes" in stack.request(stack.facts["Demo"]).text
    refusal = stack.request("http://none.localhost", headers={"Accept": "text/html"})
    assert refusal.text.startswith("<!doctype")
    instance = stack.api.instance(template="demo-web").becomes("Running")
    assert "The Library" in stack.request(instance).text
    with Receiver() as scoreboard:
        webhook = stack.api.create("webhooks", url=scoreboard.url)["id"]
        assert stack.api.post(f"webhooks/{webhook}:ping?wait=30").json()["state"] == "succeeded"
    for page in (
        "admin/login/",
        "static/kimo/countdown.js",
        "static/unfold/css/styles.css",
        "api/v1/docs",
        "api/v1/schema",
    ):
        assert stack.http.get(f"{stack.origin}/{page}").status_code == 200
    assert "Traceback" not in stack.said()


def test_scripts_up_in_a_fresh_checkout(tmp_path):
    shutil.copytree(ROOT, tmp_path / "checkout", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    variables = {
        "PYTHON": sys.executable,
        "PIP_COMPILE": "false",
    }  # Most of what it installs is never imported.
    with Stack(tmp_path, [tmp_path / "checkout/scripts/up"], {"cwd": "/"}, **variables) as stack:
        assert_works(stack)


def test_a_wheel_runs_for_an_ordinary_user_with_fetched_servers():
    """Root hands it to another user. Either way, nothing of the checkout is in reach."""
    python, options = sys.executable, {}
    if os.geteuid() == 0:
        python, user = f"/usr/bin/python3.{sys.version_info.minor}", pwd.getpwnam("nobody")
        need(Path(python).exists(), f"To run as another user, it needs {python}")
        options = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
    with tempfile.TemporaryDirectory() as name:
        folder, venv = Path(name), Path(name, "venv")
        run(sys.executable, "-m", "build", "--no-isolation", "-o", folder, ROOT)
        run(python, "-m", "venv", "--without-pip", venv)
        (wheel,) = folder.glob("*.whl")
        pip = (sys.executable, "-m", "pip", "--python", venv)
        run(*pip, "install", "--no-compile", "-c", ROOT / "requirements.txt", wheel)
        if options:
            run("chown", "-hR", f"{options['user']}:{options['group']}", folder)
        fetched = map(programs.fetch, (f"postgresql={programs.POSTGRES_VERSION}", "valkey-server"))
        path = os.pathsep.join(map(str, [*fetched, Path(programs.bubblewrap() or ".").parent, os.defpath]))
        settings = {"PATH": path, "HOME": name, "KIMO_ALLOWED_USERS": "root"}
        with Stack(folder, [venv / "bin/kimo", "up"], {"cwd": "/", **options}, **settings) as stack:
            assert_works(stack)
            rooted = {"user": 0, "flag_file": "/flag", "command": "[ $(id -u) = 0 ] && exec python3 app.py"}
            instance = stack.api.instance(rooted).becomes("Running")
            assert stack.request(instance, "/file?name=/flag").text == instance["flag"] + "\n"
            session = stack.session()
            session.do("pause"), session.do("resume")
            assert session.output("echo ran >note; cat note") == "ran\n"
            assert "NOT ISOLATED" not in stack.said()
