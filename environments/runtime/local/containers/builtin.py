"""The built-in image, for helper pods and for templates that name none. It needs no registry.

It has the host's system folders, read-only, with Python, Node.js and git from conda-forge in /opt/kimo.
Nothing else of the host is visible: neither /usr/local, /opt and /home, nor Kimo's own Python.
"""

import os
import shutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec.structs import replace

from environments.runtime.local.containers import mounts, paths
from environments.runtime.local.containers.ids import IdMap
from environments.runtime.local.containers.images import ImageConfig, UnpackedImage
from environments.runtime.local.engine import Bind
from environments.runtime.spec import DEFAULT_PATH, USER_ID

TOOLS_FOLDER = "/opt/kimo"
BUILDAH_FOLDER = "/opt/buildah"
PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64")
SYSTEM_FOLDERS = (
    *(f"/usr/{name}" for name in (*PROGRAM_FOLDERS, "libexec", "include", "share")),
    *(f"/{name}" for name in PROGRAM_FOLDERS),
    "/nix/store",
)
# Not all of /etc, which may hold secrets.
ETC_ENTRIES = (
    *("alternatives", "fonts", "gai.conf", "ld.so.cache", "localtime", "mime.types", "os-release"),
    *("pki/ca-trust", "pki/tls/certs", "protocols", "services", "ssl/certs", "ssl/openssl.cnf", "terminfo"),
)
PASSWD = "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/nonexistent:/usr/sbin/nologin\n"
GROUP = "root:x:0:\nnogroup:x:65534:\n"


def create_image(tools: Path, private: Collection[Path], ids: IdMap) -> UnpackedImage:
    """Lay out the image's one layer in memory, and return the image.

    `tools` is the conda prefix that was installed for TOOLS_FOLDER. Any of `private` that lies in a
    system folder is masked with an empty file or folder.
    """
    layer = mounts.STAGING / "builtin"
    for folder in ("etc", "home", "opt", "root", "usr/local/bin", "var"):
        (layer / folder).mkdir(parents=True)
    paths.write_text(layer, "/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n", 0)
    for name in ETC_ENTRIES:
        _copy(Path("/etc", name), layer / "etc" / name)
    visible = [folder for folder in map(Path, SYSTEM_FOLDERS) if folder.exists()]
    for link in filter(Path.is_symlink, visible):
        paths.make_folder(layer, str(link.parent), 0).joinpath(link.name).symlink_to(link.readlink())
    for path in (layer, *layer.rglob("*")):
        os.chown(path, ids.to_host(0), ids.to_host(0), follow_symlinks=False)
        if path.is_dir() and not path.is_symlink():
            path.chmod(0o755)
    folders = [folder for folder in visible if not folder.is_symlink()]
    binds = [Bind("", folder, str(folder), read_only=True) for folder in folders]
    binds += [Bind("", tools, TOOLS_FOLDER, read_only=True), *_mask_private_paths(private, folders)]
    env = [f"PATH={TOOLS_FOLDER}/bin:{DEFAULT_PATH}", "LANG=C.UTF-8"]
    config = ImageConfig(env=env, user=f"{USER_ID}:{USER_ID}")
    return UnpackedImage([str(layer)], config, PASSWD, GROUP, binds)


def with_buildah(image: UnpackedImage, prefix: Path) -> UnpackedImage:
    """Return the built-in image with buildah in it, for the pod that builds a Containerfile."""
    env = [*(image.config.env or ()), f"PATH={BUILDAH_FOLDER}/bin:{image.env['PATH']}"]
    binds = [*image.binds, Bind("", prefix, BUILDAH_FOLDER, read_only=True)]
    # A build uses the pod's own network, but buildah insists on finding this program, which it never runs.
    binds.append(Bind("", Path("/bin/sh"), "/usr/local/libexec/podman/netavark", read_only=True))
    return replace(image, config=replace(image.config, env=env), binds=binds)


def _copy(source: Path, target: Path) -> None:
    """Copy a file or a folder if it exists. Entries of a folder that not everyone may read are left out."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, symlinks=True, ignore=_not_world_readable)
    elif source.is_file():
        shutil.copy(source, target)


def _not_world_readable(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if not Path(folder, name).lstat().st_mode & 0o004]


def _mask_private_paths(private: Collection[Path], visible: list[Path]) -> Iterator[Bind]:
    """Yield an empty bind over each private path, and Kimo's virtualenv, that is in a `visible` folder."""
    (empty := mounts.STAGING / "empty").mkdir()
    hidden = {*private, *([Path(sys.prefix).resolve()] if sys.prefix != sys.base_prefix else [])}
    for path in sorted(hidden, reverse=True):
        if path.exists() and any(path.is_relative_to(folder) for folder in visible):
            yield Bind("", empty if path.is_dir() else Path(os.devnull), str(path), read_only=True)
