"""`scripts/test --real-node`: boots the emulated machine, and runs pytest on its network."""

import fcntl
import os
import shutil
import subprocess
import sys

from kimo.stack import programs
from tests.cluster import cluster, real_node
from tests.real_node import kimo_image

SLOWNESS = 10
TIMEOUT_S = 3600
DEFAULT_TESTS = "tests/environments/runtime/test_contract.py tests/real_node"


def main(arguments):
    """Run the tests, and return pytest's exit code."""
    tools = programs.fetch(*real_node.PACKAGES)
    os.environ["PATH"] = os.pathsep.join([str(tools), os.environ["PATH"], "/usr/sbin"])
    if missing := [package for name, package in real_node.PROGRAMS.items() if not shutil.which(name)]:
        sys.exit(f"The real node needs more programs: apt-get install {' '.join(missing)}")
    if os.geteuid() != 0:
        sys.exit("The real node needs root, to make its network namespace. qemu itself runs as nobody.")

    folder = programs.cache_path("emulated-node")
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Only one machine runs at a time.
        # The machine's network has no route out, so all downloads come first.
        programs.fetch(*cluster.PACKAGES), programs.fetch(cluster.HELM)
        programs.postgres(None), programs.redis(), programs.container_tools()
        real_node.build(folder)
        kimo_image.build(folder)
        with real_node.running(folder):
            variables = {"KIMO_TEST_SLOWNESS": str(SLOWNESS)} | os.environ | {real_node.VARIABLE: str(folder)}
            pytest = [sys.executable, "-m", "pytest", "-n0", "--all", f"--timeout={TIMEOUT_S}"]
            command = [real_node.SCRIPT, "run", folder, *pytest, "-o", f"testpaths={DEFAULT_TESTS}"]
            return subprocess.run([*command, *arguments], env=variables).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
