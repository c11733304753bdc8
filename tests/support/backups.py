"""Runs the commands of docs/operations/backup.md, word for word."""

import io
import os
import re
import subprocess

from django.conf import settings
from django.core.management import call_command
from django.db import connection

from kimo.stack import programs
from tests.support.waiting import ROOT

BACK_UP, RESTORE = re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / "docs/operations/backup.md").read_text())


def database_url(name=None):
    return f"{settings.HOME.database_url.rpartition('/')[0]}/{name or connection.settings_dict['NAME']}"


def run_script(script, folder, **variables):
    """Run a shell script with PostgreSQL's programs on PATH, and assert that it succeeds with no stderr."""
    major = int((settings.HOME.path / "postgres/PG_VERSION").read_text())
    variables |= {"PATH": f"{programs.postgres(major)}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def dump(folder):
    run_script(BACK_UP.splitlines()[0], folder, KIMO_DATABASE_URL=database_url())


def roll_back(folder):
    """Restore this process's database from the dump in `folder`. Redis and files are left as they are."""
    connection.close(), connection.close_pool()
    run_script(f"{RESTORE.splitlines()[0]} --clean", folder, KIMO_DATABASE_URL=database_url())


def run_restored_command(*options):
    """Run `kimo manage restored`, and return its output."""
    call_command("restored", *options, stdout=(output := io.StringIO()))
    return output.getvalue()
