"""The program of a helper pod that works on stored files. No workload runs beside it."""

import os
import resource
import time

from . import files, revisions, server, sizes
from .capture import Sender
from .link import Link


class HelperCalls:
    """Each public method is one call."""

    get_file = staticmethod(files.get)
    put_file = staticmethod(files.put)
    put_link = staticmethod(files.put_link)
    delete_file = staticmethod(files.delete)
    describe_revision = staticmethod(revisions.describe)
    send_manifest = staticmethod(revisions.send_manifest)
    stage = staticmethod(revisions.stage)
    apply = staticmethod(revisions.apply)
    find_oversized = staticmethod(sizes.find_oversized)

    def hello(self, link: Link) -> None:
        link.send({"boot": "helper"})

    def capture(self, link: Link) -> None:
        """Send the workspace as a tree. File calls wait meanwhile."""
        link.wait_at_most(60)
        with files.stillness:
            began = time.monotonic()
            Sender(link).send_tree(os.path.realpath(os.environb[b"WORKSPACE"]))
        link.send({"is_last": True, "frozen_ms": round((time.monotonic() - began) * 1000)})


def main() -> None:
    """Answer calls until the pod is deleted."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if most != resource.RLIM_INFINITY:  # Each level of folders takes a descriptor.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server.serve(*server.listen_as_pod(), HelperCalls())
