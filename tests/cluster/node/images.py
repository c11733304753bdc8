"""The images of a stand-in node.

Two names stand for this machine's programs, and one for busybox. Images in a loopback registry are really
pulled.
"""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

HOST_PYTHON = "python:3.13-slim"
BUILDAH = "quay.io/buildah/stable:v1"
BUSYBOX = "busybox:1.37"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
NAME = re.compile(r"([a-z0-9.-]+(:\d+)?/)?[a-z0-9]+([._/-]+[a-z0-9]+)*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?")


class CannotStart(Exception):
    def __init__(self, reason, message):
        self.reason, self.message = reason, message


@dataclass
class Image:
    mounts: list
    env: dict = field(default_factory=lambda: {"PATH": "/usr/local/bin:/usr/bin:/bin"})
    entrypoint: list = field(default_factory=list)
    cmd: list = field(default_factory=lambda: ["sh"])
    working_dir: str = "/"
    account: tuple = (0, 0)
    volumes: dict = field(default_factory=dict)
    """Each VOLUME, and the folder of the unpacked image that it begins as."""


pulled = {}
"""The images that this node has downloaded, by name. Like a kubelet, it forgets whose login pulled them."""


async def pull(name, policy, logins, cache):
    """Return the image, from the node's cache if `policy`, which is an `imagePullPolicy`, allows that."""
    if name in pulled and policy != "Always":
        return pulled[name]
    if not NAME.fullmatch(name):
        raise CannotStart(
            "InvalidImageName", f'Failed to apply default image tag "{name}": invalid reference format'
        )
    if name in (HOST_PYTHON, BUILDAH):
        folders = {
            "/usr",
            "/bin",
            "/sbin",
            "/lib",
            "/lib64",
            "/etc/alternatives",
            sys.prefix,
            sys.base_prefix,
        }
        folders |= {"/etc/ld.so.cache", *(["/etc/passwd"] if name == BUILDAH else [])}
        mounts = [word for folder in sorted(folders) for word in ("--ro-bind-try", folder, folder)]
        return Image(mounts, {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "LANG": "C.UTF-8"})
    if name == BUSYBOX and shutil.which("busybox"):
        if not (cache / "busybox").exists():
            build_busybox_root(cache / "busybox")
        return Image(_mounts(cache / "busybox"))
    cause = "not found"
    if match := re.fullmatch(r"(127\.0\.0\.1:\d+)/([^:@]+)[:@]?(.*)", name):
        # As in a kubelet, a login applies to each image whose name begins with its key.
        login = next((login for key, login in logins.items() if name.startswith(key)), None)
        try:
            pulled[name] = await _download(match[1], match[2], match[3] or "latest", login, cache)
            return pulled[name]
        except aiohttp.ClientResponseError as error:
            cause = f"unexpected status from {error.request_info.url}: {error.status} {error.message}"
        except aiohttp.ClientError as error:
            cause = str(error)
    # Like containerd's, this message repeats the image at each level and ends with the cause.
    raise CannotStart(
        "ErrImagePull", f'failed to pull and unpack image "{name}": failed to resolve "{name}": {cause}'
    )


def build_busybox_root(root):
    (root / "bin").mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), root / "bin")
    for applet in set(subprocess.check_output(["busybox", "--list"], text=True).split()) - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")


async def _download(registry, repository, reference, login, cache):
    headers = {"Accept": MANIFEST}
    if login:
        headers["Authorization"] = f"Basic {login['auth']}"
    async with aiohttp.ClientSession(f"http://{registry}/v2/{repository}/", headers=headers) as session:

        async def get(path):
            return await session.get(path, raise_for_status=True)

        manifest = await (await get(f"manifests/{reference}")).json(content_type=None)
        config = (await (await get(f"blobs/{manifest['config']['digest']}")).json(content_type=None))[
            "config"
        ]
        root = Path(tempfile.mkdtemp(dir=cache))
        for layer in manifest["layers"]:
            with tarfile.open(
                fileobj=io.BytesIO(await (await get(f"blobs/{layer['digest']}")).read())
            ) as archive:
                archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Since Python 3.11.4.
                archive.extractall(root)
    env = dict(pair.split("=", 1) for pair in config.get("Env", []))
    return Image(
        _mounts(root),
        env,
        config.get("Entrypoint", []),
        config.get("Cmd", []),
        config.get("WorkingDir") or "/",
        _account(root, config.get("User") or "0"),
        {
            os.path.normpath(f"/{each}".replace("//", "/")): root / each.strip("/")
            for each in config.get("Volumes", ())
        },
    )


def _account(root, name):
    """Return the user and group ids of an image's USER. A group must be given by its number."""
    user, _, group = name.partition(":")
    lines = (root / "etc/passwd").read_text().splitlines() if (root / "etc/passwd").exists() else []
    entries = (line.split(":") for line in lines)
    uid, gid = next((each[2:4] for each in entries if user in (each[0], each[2])), (user, 0))
    return int(uid), int(group or gid)


def _mounts(root):
    """Return bwrap's options for an unpacked image. /etc is left writable, to take a mount point."""
    shown = [entry for entry in root.iterdir() if entry.name not in ("dev", "etc", "proc", "sys", "tmp")]
    shown += root.glob("etc/*")
    return [word for each in shown for word in ("--ro-bind-try", str(each), f"/{each.relative_to(root)}")]
