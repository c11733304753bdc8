"""Builds Kimo's image without a registry, and starts its processes as a container runtime would."""

import json
import os
import re
import shlex
import shutil
import ssl
import subprocess
from pathlib import Path

from kimo.stack import programs
from tests.cluster.node.images import build_busybox_root
from tests.support.waiting import ROOT

GLIBC = re.compile(r"(ld-linux.*|lib(c|dl|m|pthread|resolv|rt|util))\.so\.\d")
EXCLUDED_FILES = (
    "*.a",
    "libpython*",
    "libicu*",
    "libtcl*",
    "libtk*",
    "tcl*",
    "tk*",
    "idlelib",
    "ensurepip",
    "test",
)
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


class Image:
    """The built image, which takes root to build. `root` holds its files, and `config` its OCI config."""

    def __init__(self, folder, **arguments):
        self.folder = folder
        self._make_base("localhost/base")
        arguments = [f"--build-arg={name}={value}" for name, value in arguments.items()]
        options = ("--isolation=chroot", "--network=host", "--pull-never", "--build-arg=BASE=localhost/base")
        self.buildah(
            "build", *options, *arguments, "--file=deploy/Containerfile", "--tag=localhost/kimo", "."
        )
        self.config = json.loads(self.buildah("inspect", "--type=image", "localhost/kimo"))["OCIv1"]["config"]
        self.root = Path(self.buildah("mount", self.buildah("from", "--pull-never", "localhost/kimo")))

    def buildah(self, *arguments):
        store = (f"--root={self.folder}/store", f"--runroot={self.folder}/run", "--storage-driver=vfs")
        return subprocess.check_output(["buildah", *store, *arguments], cwd=ROOT, text=True).strip()

    def command(self, *arguments, environ, sockets=()):
        """Return a command that runs the image with a read-only root.

        The process sees none of this machine's files except `sockets`, which are mounted in its /tmp.
        """
        variables = [*self.config["Env"], *map("=".join, environ.items())]
        start = ["env", "-i", *variables, shutil.which("chroot"), f"--userspec={self.config['User']}", "."]
        steps = [
            f"mount --bind -o ro {self.root} {self.root} && cd {self.root}",
            "mount -t proc proc proc && mount -t tmpfs devices dev && mkdir -m 1777 dev/shm",
            *(f": >dev/{name} && mount --bind /dev/{name} dev/{name}" for name in ("null", "urandom")),
            *(f"mount -t tmpfs scratch .{folder}" for folder in ("/tmp", *self.config["Volumes"])),
            *(f": >tmp/{each.name} && mount --bind {each} tmp/{each.name}" for each in sockets),
            f"exec {shlex.join([*start, *self.config['Entrypoint'], *arguments])}",
        ]
        return ["unshare", "--mount", "sh", "-c", " && ".join(steps)]

    def _make_base(self, name):
        """Build a base image from conda-forge's Python and this machine's busybox and C library."""
        container = self.buildah("from", "scratch")
        root, python = Path(self.buildah("mount", container)), programs.fetch("python=3.13", "pip")
        build_busybox_root(root)
        for folder in ("dev", "proc", "tmp", "lib", "usr/local/bin", "etc/ssl/certs"):
            (root / folder).mkdir(parents=True)
        shutil.copy(python / "python3", root / "usr/local/bin")
        ignore = shutil.ignore_patterns(*EXCLUDED_FILES)
        shutil.copytree(python.parent / "lib", root / "usr/local/lib", symlinks=True, ignore=ignore)
        linked = subprocess.check_output(["ldd", "/bin/sh"], text=True)
        libc, loader = (Path(re.search(rf"/\S+/{name}\S+", linked)[0]) for name in (r"libc\.", "ld-linux"))
        for library in [loader, *(each for each in libc.parent.iterdir() if GLIBC.fullmatch(each.name))]:
            (copy := root / library.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, copy)
        shutil.copy(ssl.get_default_verify_paths().cafile or CA_BUNDLE, f"{root}{CA_BUNDLE}")
        (root / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\n")
        variables = {"PATH": "/usr/local/bin:/bin", "SSL_CERT_FILE": CA_BUNDLE, "PIP_CERT": CA_BUNDLE}
        variables |= {name: os.environ[name] for name in ["PIP_INDEX_URL"] if name in os.environ}
        self.buildah("config", *(f"--env={name}={value}" for name, value in variables.items()), container)
        self.buildah("commit", "--quiet", "--rm", container, name)
