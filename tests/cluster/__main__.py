"""Runs the test cluster until Ctrl-C, and prints the settings that point Kimo at it."""

import signal
import tempfile
from contextlib import suppress

from tests.cluster.cluster import TestCluster

signal.signal(signal.SIGTERM, signal.default_int_handler)
with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory() as folder, TestCluster(folder) as cluster:
    settings = " ".join(map("=".join, cluster.namespace().settings().items()))
    print(f"{settings} scripts/up\n\nThe administrator's kubeconfig is {cluster.kubeconfig}", flush=True)
    signal.pause()
