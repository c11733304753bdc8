"""The README's first command, in an environment of its own: the tests' libraries would hide a missing one.

The wheel is tested in the image, which installs one.
"""

import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

from kimo.stack import programs
from tests.support.receiver import Receiver
from tests.support.stack import Stack
from tests.support.waiting import ROOT

PAGES = ("admin/login/", "static/kimo/countdown.js", "static/unfold/css/styles.css", "api/v1/schema")


def test_scripts_up_in_a_fresh_checkout_for_an_ordinary_user_with_fetched_servers():
    """Root hands it to another user."""
    with tempfile.TemporaryDirectory() as name:
        folder, options = Path(name), {"cwd": "/"}
        shutil.copytree(ROOT, folder / "checkout", ignore=shutil.ignore_patterns(".*", "__pycache__"))
        if os.geteuid() == 0:
            user = pwd.getpwnam("nobody")
            options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            subprocess.run(["chown", "-hR", f"{user.pw_uid}:{user.pw_gid}", folder], check=True)
        fetched = map(programs.fetch, (f"postgresql={programs.POSTGRES_VERSION}", "valkey-server"))
        path = os.pathsep.join(map(str, [*fetched, Path(programs.bubblewrap() or ".").parent, os.defpath]))
        settings = {
            "PATH": path,
            "HOME": name,
            "PYTHON": str(programs.fetch("python=3.13", "pip") / "python3"),
            "PIP_COMPILE": "false",  # Most of what it installs is never imported.
            "KIMO_ALLOWED_USERS": "root",
        }
        with Stack(folder, [folder / "checkout/scripts/up"], options, **settings) as stack:
            assert "Notes" in stack.request(stack.facts["Demo"]).text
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
            assert session.output("echo ran >note; cat note") == "ran\n"
            assert [words for words in ("NOT ISOLATED", "Traceback") if words in stack.said()] == []
