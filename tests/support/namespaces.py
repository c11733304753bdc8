import signal
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from kimo.core.orphans import die_with_parent


@contextmanager
def namespace(*kinds):
    """New namespaces, named as `unshare` names them. `enter` is a prefix that runs a command in them."""
    command = ["unshare", *kinds, "sh", "-c", "echo; exec cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, preexec_fn=die_with_parent(signal.SIGKILL)) as holder:
        assert holder.stdout.readline()
        enter = ["nsenter", f"--target={holder.pid}", *kinds]
        yield SimpleNamespace(
            pid=holder.pid,
            enter=enter,
            run=lambda script: subprocess.run([*enter, "sh", "-ec", script], check=True),
        )
