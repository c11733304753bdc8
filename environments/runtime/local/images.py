"""The images that Kimo has built, unpacked for this node's pods. buildah does that, in a sandbox."""

import asyncio
import json
import os
import time
from collections.abc import Callable, Collection
from pathlib import Path

import msgspec
from msgspec import Struct

from environments.runtime.local.disks import discard
from environments.runtime.local.sandbox import PATH, Bind, Sandbox
from environments.runtime.logins import docker_config
from environments.runtime.spec import BUILDER_CAPABILITIES, PodSpec, registry_of

PULL_S = 1800
USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
KEPT_UNUSED_S = 7 * 86400
POLICY = {"default": [{"type": "insecureAcceptAnything"}]}  # Kimo has checked the signature of this digest.
UNPACK = """set -eu
mkdir tmp && export TMPDIR="$PWD/tmp"
buildah() { command buildah --root "$PWD/tmp/store" --runroot "$PWD/tmp/run" --storage-driver vfs "$@"; }
printf %s "$POLICY" >tmp/policy.json && printf %s "$AUTH" >tmp/auth.json
name=$(buildah from -q --signature-policy tmp/policy.json --authfile tmp/auth.json --tls-verify="$2" "$1")
root=$(buildah mount "$name")
chmod u+rwx "$root" && mv "$root" root
buildah inspect --format '{{printf "%s" .Config}}' "$name"
rm -rf tmp
"""


class CannotPull(Exception):
    pass


class Config(Struct, rename="pascal"):
    env: list[str] | None = None
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None
    working_dir: str = ""


class Description(Struct):
    config: Config = msgspec.field(default_factory=Config)


class Image(Struct):
    root: Path
    config: Config

    @property
    def env(self) -> dict[str, str]:
        pairs = (pair.partition("=") for pair in self.config.env or ())
        fit = {name: value for name, _, value in pairs if name.isascii() and name.isidentifier()}
        return {"PATH": USUAL_PATH, **{name: value for name, value in fit.items() if name != "HOME"}}

    @property
    def command(self) -> tuple[str, ...]:
        return (*(self.config.entrypoint or ()), *(self.config.cmd or ()))


class Images:
    def __init__(self, folder: Path, sandbox: Sandbox, in_use: Callable[[], Collection[str]]) -> None:
        self._folder, self._sandbox, self._in_use = folder, sandbox, in_use
        self._pulls: dict[Path, asyncio.Task[None]] = {}

    async def get(self, spec: PodSpec) -> Image:
        """Pods that ask at once share one pull, and none can call it off."""
        place = self._place(spec.image)
        if not place.exists():
            if place not in self._pulls:
                self._pulls[place] = asyncio.create_task(self._pull(spec, place))
                self._pulls[place].add_done_callback(lambda _: self._pulls.pop(place))
            await asyncio.shield(self._pulls[place])
        os.utime(place)
        return Image(place / "content/root", _config((place / "config.json").read_bytes()))

    def _place(self, image: str) -> Path:
        return self._folder / image.rpartition(":")[2]

    async def _pull(self, spec: PodSpec, place: Path) -> None:
        draft = place.with_suffix(".part")
        await asyncio.to_thread(self._make_room, draft, {*map(self._place, self._in_use())})
        try:
            (draft / "content").mkdir(parents=True)
            self._sandbox.hand_over(draft / "content")
            description = await self._unpack(spec, draft / "content")
            _config(description)
            if (draft / "content/root").is_symlink():  # The node would mount whatever it leads to.
                raise CannotPull("Its root is a link")
            (draft / "config.json").write_bytes(description)
            await asyncio.to_thread(os.sync)  # What has the name must be whole, also after a power cut.
            draft.rename(place)
        finally:
            await asyncio.to_thread(discard, draft)

    def _make_room(self, draft: Path, in_use: set[Path]) -> None:
        discard(draft)
        for place in set(self._folder.glob("*")) - in_use:
            if time.time() - place.stat().st_mtime > KEPT_UNUSED_S:
                discard(place.rename(place.with_suffix(".old")))

    async def _unpack(self, spec: PodSpec, folder: Path) -> bytes:
        assert spec.built
        binds = [Bind("WORKSPACE", folder, "/workspace", read_only=False)]
        logins = {registry_of(spec.image): spec.registry_login} if spec.registry_login else {}
        env = {"POLICY": json.dumps(POLICY), "AUTH": docker_config(logins)}
        command = ("sh", "-c", UNPACK, "unpack", spec.image, str(not spec.built.plain_http).lower())
        process = await asyncio.create_subprocess_exec(
            *self._sandbox.shell(binds, 64, 0, BUILDER_CAPABILITIES, is_builder=True),
            **dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE),  # type: ignore[arg-type]
            env={"PATH": PATH},
        )
        try:
            async with asyncio.timeout(PULL_S):
                output, errors = await process.communicate(self._sandbox.script(command, env, binds, {}, ":"))
        except TimeoutError:
            raise CannotPull(f"It was not unpacked after {PULL_S} s") from None
        finally:
            if process.returncode is None:
                process.kill()
        if process.returncode:
            raise CannotPull(errors.decode(errors="replace").strip()[-400:])
        return output


def _config(description: bytes) -> Config:
    try:
        return msgspec.json.decode(description, type=Description).config
    except msgspec.DecodeError as error:
        raise CannotPull(f"Its configuration cannot be read: {error}") from None
