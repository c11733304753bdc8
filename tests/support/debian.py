"""A root file system from Debian's packages, built once and kept in Kimo's cache."""

import fcntl
import shutil
import subprocess

from kimo.stack import programs
from tests.support.needs import need

PACKAGES = ("nginx-light", "postgresql-15", "python3-pip", "sudo")
SKIP_POSTGRES_CLUSTER = 'mkdir -p "$1/etc/postgresql-common/createcluster.d" && echo create_main_cluster=false >"$1/etc/postgresql-common/createcluster.d/none.conf"'  # noqa: E501
EXCLUDED_PATHS = (
    "/usr/share/doc/*",
    "/usr/share/locale/*",
    "/usr/share/man/*",
    "*/libLLVM*",
    "*/libz3*",
    "*/bitcode/*",
)


def layer():
    """Return the root file system as a compressed image layer, building it on first use."""
    archive = programs.cache_path(f"debian-{'-'.join(PACKAGES)}") / "root.tar.gz"
    archive.parent.mkdir(parents=True, exist_ok=True)
    with (archive.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not archive.exists():
            need(shutil.which("mmdebstrap"), "This test needs mmdebstrap")
            options = [
                "--quiet",
                "--variant=apt",
                f"--include={','.join(PACKAGES)}",
                f"--setup-hook={SKIP_POSTGRES_CLUSTER}",
            ]
            options += [
                "--dpkgopt=force-unsafe-io",
                *(f"--dpkgopt=path-exclude={each}" for each in EXCLUDED_PATHS),
            ]
            subprocess.run(
                ["mmdebstrap", *options, "bookworm", draft := archive.with_name("draft.tar.gz")], check=True
            )
            draft.rename(archive)
    return archive.read_bytes()
