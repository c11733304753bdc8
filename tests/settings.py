"""Kimo's settings for tests, with a separate KIMO_HOME for each test process."""

import atexit
import os
import shutil
import tempfile

from tests.support.waiting import process_number

for name in [name for name in os.environ if name.startswith("KIMO_") and not name.startswith("KIMO_TEST_")]:
    if name != "KIMO_CACHE":
        del os.environ[name]
os.environ["KIMO_HOME"] = tempfile.mkdtemp(prefix="kimo-test-")
# The tiers are: ordinary, large enough for JupyterLab, too large for any node, and low on memory.
os.environ["KIMO_TIERS"] = "0.1:512:256, 1:2048:4096, 1000:512:256, 0.1:48:256"
os.environ["KIMO_DEFAULT_QUOTA"] = "workloads=100000,cpu=100000,memory_mib=100000000"
os.environ["KIMO_WEBHOOK_ALLOWED_NETWORKS"] = "127.0.0.1/32"
# This replaces the public registries, to which no test may connect.
os.environ["KIMO_SOURCE_REGISTRIES"] = "127.0.0.1:9"
# Where the machine allows no containers, all tests that need none still run.
os.environ["KIMO_ISOLATION"] = "optional"
# Each test process has its own range, because a pod binds its port some time after the node chose it.
_first_port = 20000 + 1200 * process_number()
os.environ["KIMO_LOCAL_PORTS"] = f"{_first_port}-{_first_port + 1199}"
atexit.register(shutil.rmtree, os.environ["KIMO_HOME"], ignore_errors=True)

from kimo.settings import *  # noqa: E402, F403

PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
