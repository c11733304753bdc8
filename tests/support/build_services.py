"""What builds need: registries on loopback, the real tools, a signing key, and made-up advisories."""

import gzip
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from contextlib import ExitStack

from kimo import config
from kimo.config import builds
from kimo.stack import programs
from tests.support.needs import need
from tests.support.registry import LOGIN, Registry, busybox_layer
from tests.support.waiting import ROOT

# The tests run the versions that Kimo's image has.
TOOLS = re.search(r'ARG TOOLS="(.+)"', (ROOT / "deploy/Containerfile").read_text())[1].split()
FROM_BUSYBOX = "FROM scratch\nCOPY bin /bin"
CRITICAL = "CVSS:3.1/AV:N/AC:L/PR:N/UI:N/S:U/C:H/I:H/A:H"
LOW = "CVSS:3.1/AV:L/AC:H/PR:H/UI:R/S:U/C:L/I:N/A:N"
ADVISORIES = {
    "TEST-1": ("PyPI", "leaky", CRITICAL, "1.1"),
    "TEST-2": ("PyPI", "creaky", LOW, None),
    "TEST-3": ("Debian:12", "glibc", CRITICAL, None),
    "TEST-4": ("Debian:11", "bash", CRITICAL, None),
}


class BuildServices(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    @staticmethod
    def missing_programs():
        tools = [tool for tool in ("buildah", "docker-registry", "busybox") if not shutil.which(tool)]
        return tools if sys.platform == "linux" else ["Linux"]

    def __enter__(self):
        for name in ("private", "public", "bin"):
            (self.folder / name).mkdir()
        self.private_registry = self.enter_context(Registry(self.folder / "private"))
        self.private_image, self.login = self.private_registry.image, LOGIN
        self.base = self.enter_context(Registry(self.folder / "public", is_private=False)).image
        self.hosts = [image.partition("/")[0] for image in (self.private_image, self.base)]
        for tool in (spec.partition("=")[0] for spec in TOOLS):
            (self.folder / "bin" / tool).symlink_to(programs.fetch(*TOOLS) / tool)
        self.environ = {
            "PATH": f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "KIMO_REGISTRY": "{username}:{password}@{host}/kimo".format(**self.login, host=self.hosts[0]),
            "KIMO_SOURCE_REGISTRIES": ", ".join(self.hosts),
            "KIMO_ADVISORIES": str(self._write_advisories()),
            "KIMO_SIGNING_KEY": str(self.new_key("cosign").with_suffix(".key")),
            "KIMO_SIGNING_PASSWORD": "key-password",
            "KIMO_TRUSTED_KEYS": str(self.folder / "cosign.pub"),
            "KIMO_BUILD_SIZE": "0.1:1024:1024",
        }
        return self

    def configure(self, settings, monkeypatch):
        for name, value in self.environ.items():
            monkeypatch.setenv(name, value)
        settings.REGISTRY, settings.SOURCE_REGISTRIES = builds.registry(), builds.source_registries()
        settings.ADVISORIES, settings.BUILD_SIZE = config.path("KIMO_ADVISORIES"), builds.pod_size()
        settings.SIGNING_KEY, settings.TRUSTED_KEYS = builds.signing_key(), builds.trusted_keys()
        settings.SIGNING_PASSWORD = self.environ["KIMO_SIGNING_PASSWORD"]

    def cosign(self, *arguments):
        env = {"COSIGN_PASSWORD": "key-password", "HOME": str(self.folder)}
        return subprocess.run(
            [self.folder / "bin/cosign", *arguments], cwd=self.folder, env=env, capture_output=True, text=True
        )

    def new_key(self, name):
        """Create a cosign key pair unless it exists, and return the public key's path."""
        if not (self.folder / f"{name}.pub").exists():
            self.cosign("generate-key-pair", f"--output-key-prefix={name}").check_returncode()
        return self.folder / f"{name}.pub"

    def busybox_context(self):
        """Return a build context for FROM_BUSYBOX, since the test cluster's pods cannot pull a base image."""
        with tarfile.open(fileobj=(packed := io.BytesIO(busybox_layer())), mode="a") as archive:
            # A real root file system has device nodes too.
            (device := tarfile.TarInfo("./dev/null")).type = tarfile.CHRTYPE
            archive.addfile(device)
        return gzip.compress(packed.getvalue(), 1)

    def _write_advisories(self):
        for name, (ecosystem, package, vector, fix) in ADVISORIES.items():
            events = [{"introduced": "0"}, *([{"fixed": fix}] if fix else [])]
            affected = {
                "package": {"ecosystem": ecosystem, "name": package},
                "ranges": [{"type": "ECOSYSTEM", "events": events}],
            }
            advisory = {
                "id": name,
                "modified": "2026-01-01T00:00:00Z",
                "summary": f"<b>A fault</b> in {package}",
            }
            advisory |= {"severity": [{"type": "CVSS_V3", "score": vector}], "affected": [affected]}
            (folder := self.folder / "advisories/osv-scanner" / ecosystem.partition(":")[0]).mkdir(
                parents=True, exist_ok=True
            )
            with zipfile.ZipFile(folder / "all.zip", "a") as archive:
                archive.writestr(f"{name}.json", json.dumps(advisory))
        return self.folder / "advisories"


def fake_pip_install(name):
    """Return a Containerfile line that makes version 1.0 of a pip package appear to be installed."""
    folder, metadata = (
        f"/usr/lib/python3/site-packages/{name}-1.0.dist-info",
        rf"Name: {name}\nVersion: 1.0\n",
    )
    return f"RUN mkdir -p {folder} && printf '{metadata}' >{folder}/METADATA"


def require_build_services(build_services):
    need(build_services, f"Builds need {', '.join(BuildServices.missing_programs())}")
    return build_services
