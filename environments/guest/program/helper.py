"""The program of a helper pod that works on stored files. No workload runs beside it."""

import resource

from . import files, revisions, server, sizes, volumes
from .capture import send_workspace
from .channel import Channel
from .draining import DrainingCalls
from .volume_files import VolumeCalls, within_size


class HelperCalls(VolumeCalls):
    """The calls that a helper pod serves. Their names and parameter names are part of the protocol."""

    get_file = staticmethod(files.get_file)
    put_file = staticmethod(within_size(files.put_file))
    put_link = staticmethod(within_size(files.put_link))
    delete_file = staticmethod(files.delete_file)
    describe_revision = staticmethod(revisions.describe_revision)
    send_manifest = staticmethod(revisions.send_manifest)
    stage = staticmethod(revisions.stage)
    apply = staticmethod(revisions.apply)
    measure = staticmethod(sizes.measure)

    def hello(self, channel: Channel) -> None:
        channel.send({"boot": "helper"})

    def capture(self, channel: Channel) -> None:
        """Send the workspace as a tree. There are no processes to freeze."""
        send_workspace(channel, timeout_s=60, set_frozen=lambda _: None)


def main() -> None:
    """Raise the limit on open files, and serve Kimo's calls until the pod is deleted."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard_limit != resource.RLIM_INFINITY:  # Each level of folders takes a descriptor.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    calls = DrainingCalls(HelperCalls()) if volumes.list_mounted() else HelperCalls()
    server.serve(*server.listen_on_pod_port(), calls)
