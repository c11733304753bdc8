import os
import signal
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from kimo.core.child_processes import die_with_parent


def forbidding_namespaces(isolation):
    """Return a command prefix under which no namespace can be created, as in a Docker container."""
    if isolation.problem:
        return []
    if os.geteuid() == 0:
        return ["setpriv", "--bounding-set=-sys_admin"]
    # The limit is that of the new user namespace alone.
    script = (
        'echo 0 >/proc/sys/user/max_user_namespaces; exec setpriv --ambient-caps=-all --inh-caps=-all "$@"'
    )
    return ["unshare", "--user", "--map-current-user", "--keep-caps", "sh", "-ec", script, "sh"]


@contextmanager
def namespace(*kinds):
    """Create the namespaces that these `unshare` options name.

    The result's `enter` is a command prefix that runs a command in them.
    """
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
