"""Runs each guide's commands in order, as a reader would paste them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.needs import need

# Each guide must print these, in this order.
GUIDES = {
    "README.md": ["Linux", "Running", "http://notes-"],
    "docs/guides/web-apps.md": [
        *("http://guestbook.", "db.sqlite3", "Visitors", "Ada", "It failed", "Visitors", "Ada"),
        *("Guest book", "Ada", "rollback", "db.sqlite3", "suspended", "Ada", "deleted"),
    ],
    "docs/guides/ctf.md": [
        *('"Running"', '"correct":false', "7200", '"demo-tcp"'),
        *('"finals"', '"secret"', '"secret"'),
    ],
    "docs/guides/sandboxes.md": [
        *("42", "step 3", "done", "done"),
        *("paused", "running", "client_delete", "kept"),
    ],
    "docs/guides/e2b.md": ["42"],
}
# This one needs a stack with single sign-on, so its own test runs it.
NOTEBOOK_GUIDE = {"docs/guides/notebooks.md": ["class", "jupyterlab", "students", "/launch/lnk-"]}
# These are the last release's guides, under the paths that they had in it.
RELEASED_GUIDES = {
    "README.md": ["Linux", "Running", "ready", "active"],
    "docs/web-apps.md": [
        *("First draft", "Second draft", "Second draft"),
        *("suspended", "Second draft", "deleted"),
    ],
    "docs/ctf.md": GUIDES["docs/guides/ctf.md"],
    "docs/sandboxes.md": GUIDES["docs/guides/sandboxes.md"][:-1],
    "docs/e2b.md": GUIDES["docs/guides/e2b.md"],
}


def run_guide(stack, checkout, guide, folder, expected=GUIDES):
    """Run the checkout's guide in `folder`, and fail unless it prints what `expected` lists for it."""
    need(shutil.which("curl") and shutil.which("jq"), "The guides need curl and jq")
    script = "".join(
        code if language == "sh" else f"python3 <<'END'\n{code}END\n"
        for language, code in re.findall(
            r"^```(sh|python)\n(.*?)^```", (checkout / guide).read_text(), re.M | re.S
        )
    )
    # Only set-up, the port and the reader's own values differ.
    script = re.sub(r"(?m)^(scripts/|pip install|export KIMO_API_KEY=).*", "", script)
    script = script.replace(":8080", f":{stack.port}").replace(
        "https://scoreboard.example", "http://127.0.0.1:9"
    )
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {"PATH": path, "KIMO_API_KEY": stack.api.key, "KIMO_URL": stack.origin}
    (folder / "examples").symlink_to(checkout / "examples")  # A guide writes files where it is followed.
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, '"error"' in done.stdout) == (0, False), done.stdout + done.stderr
    assert re.search(".*".join(map(re.escape, expected[guide])), done.stdout, re.S), done.stdout
