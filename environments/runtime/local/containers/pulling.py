"""Pulls an image with skopeo, and unpacks the layers that the node does not have yet."""

import asyncio
import hashlib
import os
import sys
from asyncio.subprocess import PIPE
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from environments.runtime import layouts
from environments.runtime.local.containers import paths, unpack
from environments.runtime.local.containers.ids import IdMap
from environments.runtime.local.containers.images import ImageConfig, ImagePull, UnpackedImage
from environments.runtime.local.engine import CannotPull
from environments.runtime.logins import docker_config
from environments.runtime.spec import registry_of
from kimo.core.errors import KimoError
from kimo.core.storage.disk import Disk

TIMEOUT_S = 1800
MAX_LAYERS = 127
TOOL_ENV = ("PATH", "PYTHONPATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


class ConfigDocument(Struct):
    config: ImageConfig | None = None


@dataclass(frozen=True)
class Puller:
    skopeo: str
    architecture: str
    ids: IdMap
    disk: Disk

    async def __call__(self, pull: ImagePull) -> UnpackedImage:
        """Download and unpack an image, and return it with its layers' folder names. Raises `CannotPull`."""
        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await self._unpack(pull, Path(pull.source.layout or await self._download(pull)))
        except TimeoutError:
            raise CannotPull(f"{pull.name}: the pull timed out after {TIMEOUT_S} s") from None
        except (CannotPull, KimoError, OSError, msgspec.DecodeError) as error:
            raise CannotPull(f"{pull.name}: {error}") from None

    async def _download(self, pull: ImagePull) -> Path:
        """Copy the image into a new OCI layout, and return its path. Reusable layers are placeholders."""
        name, source, scratch = pull.name, pull.source, pull.scratch
        logins = {registry_of(name): source.login} if source.login else {}
        (scratch / "auth.json").write_text(docker_config(logins))
        options = ["--retry-times=2", "--authfile=auth.json"]
        skopeo, tls = [self.skopeo, "--insecure-policy", "--tmpdir=."], f"tls-verify={not source.plain_http}"

        async def read_manifest(reference: str) -> bytes:
            command = [*skopeo, "inspect", "--raw", *options, f"--{tls}", f"docker://{reference}"]
            return await self._run(command, scratch)

        repository, tag = layouts.split_name(name)
        document = await read_manifest(repository + tag)
        if chosen := layouts.choose_platform(document, self.architecture, name):
            document = await read_manifest(f"{repository}@{chosen}")
        manifest = layouts.parse(document, layouts.ImageManifest)
        missing = [each for each in manifest.layers if each.hex not in pull.reusable]
        if (total := sum(each.size for each in missing)) > layouts.MAX_BYTES:
            raise CannotPull(layouts.TOO_LARGE)
        layout = scratch / "layout"
        (layout / "blobs/sha256").mkdir(parents=True)
        for cached in (each for each in manifest.layers if each not in missing):
            with layouts.blob_path(layout, cached).open("wb") as placeholder:
                placeholder.truncate(cached.size)  # skopeo skips a blob that exists.

        def report_progress() -> None:
            with suppress(FileNotFoundError):
                done = sum(file.stat().st_blocks * 512 for file in layout.rglob("*") if file.is_file())
                pull.report(f"Pulling {name}: {min(done, total) / 1e6:.0f} of {total / 1e6:.0f} MB")

        pinned = f"docker://{repository}@sha256:{hashlib.sha256(document).hexdigest()}"
        options += [f"--src-{tls}", "--quiet", "--remove-signatures", "--dest-oci-accept-uncompressed-layers"]
        await self._run([*skopeo, "copy", *options, pinned, "oci:layout"], scratch, report_progress)
        return layout

    async def _unpack(self, pull: ImagePull, layout: Path) -> UnpackedImage:
        """Unpack the layout's layers that are not cached yet, each in a subprocess, and return the image."""
        manifest, layers, scratch = layouts.read_manifest(layout), pull.layers, pull.scratch
        if not 0 < len(manifest.layers) <= MAX_LAYERS:
            raise CannotPull(f"It has {len(manifest.layers)} layers, and must have from 1 to {MAX_LAYERS}")
        new_layers = {each.hex: each for each in manifest.layers if not (layers / each.hex).exists()}
        ids = (self.ids.owner, "" if self.ids.first is None else self.ids.first)
        for number, layer in enumerate(new_layers.values(), 1):
            pull.report(f"Unpacking {pull.name}: layer {number} of {len(new_layers)}")
            (scratch / layer.hex).mkdir()
            arguments = [layouts.blob_path(layout, layer), scratch / layer.hex, *ids]
            await self._run([sys.executable, "-m", unpack.__name__, *map(str, arguments)], scratch)
        await asyncio.to_thread(os.sync)  # A layer that has its name must be whole, also after a power cut.
        for digest in new_layers:
            if not (layers / digest).exists():  # Another pull may have brought it meanwhile.
                (scratch / digest).rename(layers / digest)

        def read_topmost(path: str) -> str:
            """Return the file's text from the highest layer that has it, or "" if none has."""
            texts = (paths.read_text(layers / each.hex, path) for each in reversed(manifest.layers))
            return next((text for text in texts if text is not None), "")

        document = layouts.read_json(layouts.blob_path(layout, manifest.config))
        config = msgspec.json.decode(document, type=ConfigDocument).config or ImageConfig()
        folders = [layer.hex for layer in manifest.layers]
        return UnpackedImage(folders, config, read_topmost("/etc/passwd"), read_topmost("/etc/group"))

    async def _run(
        self, command: list[str], scratch: Path, on_wait: Callable[[], None] = lambda: None
    ) -> bytes:
        """Run a tool and return its output. Raises `CannotPull` if it fails, or uses the disk's reserve."""
        env = {name: value for name, value in os.environ.items() if name.upper() in TOOL_ENV}
        process = await asyncio.create_subprocess_exec(
            *command, cwd=scratch, env=env | {"HOME": str(scratch)}, stdout=PIPE, stderr=PIPE
        )
        communication = asyncio.ensure_future(process.communicate())
        try:
            while not (await asyncio.wait([communication], timeout=0.05))[0]:
                if self.disk.bytes_above_reserve() < 0:
                    raise CannotPull(f"The disk of {self.disk.setting} is too full for it")
                on_wait()
        finally:
            if process.returncode is None:
                process.kill()
        output, errors = communication.result()
        if process.returncode:
            last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
            raise CannotPull(last_line.rpartition(" msg=")[2].replace("\\", "").strip('"')[-300:])
        return output
