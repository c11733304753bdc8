"""Finds bubblewrap, with which the stand-in nodes and the first release run pods."""

import shutil

from kimo.stack import programs


def path():
    return shutil.which("bwrap") or str(programs.fetch("bubblewrap") / "bwrap")
