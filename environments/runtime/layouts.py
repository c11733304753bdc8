"""An image as a folder in the OCI layout. It is untrusted, so it is checked before any tool reads it."""

import gzip
import hashlib
import io
import json
import re
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import zstandard
from msgspec import Meta, Struct

from environments.runtime.spec import registry_of
from kimo.core.errors import Invalid

T = TypeVar("T")
MAX_BYTES = 10 * 2**30
MAX_FILES = 500
MAX_JSON_BYTES = 4 * 2**20
TOO_LARGE = f"The image is larger than {MAX_BYTES // 2**30} GiB"
NO_IMAGE = "It is not an image that Kimo takes"
CHECKED_KEYS = {"config", "digest", "layers", "manifests", "size", "urls"}
FILE = re.compile(r"oci-layout|index\.json|blobs/sha256/[0-9a-f]{64}")
FOLDERS = (".", "blobs", "blobs/sha256")


PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
NAME = re.compile(
    rf"(?P<path>{PART}(?:/{PART})*)(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>sha256:[0-9a-f]{{64}}))?",
    re.ASCII,
)


class InvalidImage(Invalid):
    """An image, or its name, is not one that Kimo takes."""


class Platform(Struct):
    os: str = ""
    architecture: str = ""


class Descriptor(Struct):
    digest: Annotated[str, Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]
    urls: Annotated[list[str], Meta(max_length=0)] = []
    """Whoever reads the image would fetch these."""
    size: Annotated[int, Meta(ge=0)] = 0
    platform: Platform | None = None

    @property
    def hex(self) -> str:
        return self.digest.removeprefix("sha256:")


class Index(Struct):
    manifests: tuple[Descriptor]


class Choice(Struct):
    """What a tag leads to: images for several platforms, or with none of those, one image."""

    manifests: list[Descriptor] | None = None


class Manifest(Struct):
    config: Descriptor
    layers: Annotated[list[Descriptor], Meta(max_length=MAX_FILES)]


class PlainHeader(tarfile.TarInfo):
    """An extended header is read into memory whole, whatever size it claims."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.type == tarfile.GNUTYPE_SPARSE or (not self.isfile() and self.size > 2**16):
            raise tarfile.ReadError("a header is too long")
        return super()._proc_member(archive)  # type: ignore[misc]

    def _proc_gnusparse_10(self, *_: Any) -> None:
        raise tarfile.ReadError("it has a sparse file")


def unpack(archive: Path, folder: Path) -> None:
    """Only plain files with the layout's own names are written."""
    (folder / "blobs/sha256").mkdir(parents=True)
    try:
        with tarfile.open(archive, "r:", tarinfo=PlainHeader) as members:
            for count, member in enumerate(members):
                name = member.name.removeprefix("./")
                is_file = member.isfile() and not member.issparse() and FILE.fullmatch(name)
                if count > MAX_FILES or not (is_file or (member.isdir() and name in FOLDERS)):
                    raise InvalidImage(
                        f"The builder's archive has an entry that no image has: {name[:100]!a}"
                    )
                if content := members.extractfile(member):
                    with (folder / name).open("wb") as file:
                        shutil.copyfileobj(content, file, 2**20)
    except (tarfile.TarError, RecursionError) as error:
        raise InvalidImage(f"The builder's archive cannot be read: {error}") from None
    archive.unlink()


def check(folder: Path, carry_on: Callable[[], None]) -> None:
    """It is one image, all of it is here, and it is not too large once it is decompressed."""
    try:
        manifest, room = manifest_of(folder), MAX_BYTES
        blob(folder, manifest.config).stat()
        if sum(blob(folder, layer).stat().st_size for layer in manifest.layers) > MAX_BYTES:
            raise InvalidImage(TOO_LARGE)
        for layer in manifest.layers:
            for piece in _content(blob(folder, layer), carry_on):
                if (room := room - len(piece)) < 0:
                    raise InvalidImage(TOO_LARGE)
    except FileNotFoundError:
        raise InvalidImage("A part of the image is missing") from None
    except (gzip.BadGzipFile, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise InvalidImage(f"{NO_IMAGE}: {error}") from None


def verify_digests(folder: Path) -> None:
    """Raise InvalidImage unless each blob has the digest that names it. Layers are shared by that name."""
    for path in (folder / "blobs/sha256").iterdir():
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != path.name:
                raise InvalidImage("A part of the image does not have its digest")


def manifest_of(folder: Path) -> Manifest:
    """Return the manifest of a layout's only image."""
    (entry,) = parse(read_json(folder / "index.json"), Index).manifests
    return parse(read_json(blob(folder, entry)), Manifest)


def choose_platform(document: bytes, architecture: str, name: str) -> str | None:
    """Return the digest of an index's image for that architecture, or None if it is a single image."""
    if (choices := parse(document, Choice).manifests) is None:
        return None
    if not (
        chosen := next((each for each in choices if each.platform == Platform("linux", architecture)), None)
    ):
        raise InvalidImage(f"{name} has no image for linux/{architecture}")
    return chosen.digest


def split_name(image: str) -> tuple[str, str]:
    """Return an image's repository in full, and its `:tag` or `@digest`."""
    host = registry_of(image)
    if not (name := NAME.fullmatch(image.removeprefix(f"{host}/"))):
        raise InvalidImage(f"{image} is not a name for an image")
    host = "docker.io" if host == "index.docker.io" else host.lower()
    path = f"library/{name['path']}" if host == "docker.io" and "/" not in name["path"] else name["path"]
    return f"{host}/{path}", f"@{name['digest']}" if name["digest"] else f":{name['tag'] or 'latest'}"


def decompressed(file: Any) -> Any:
    """Return a file from which a layer's tar archive can be read."""
    mark = file.peek(6)
    if mark.startswith((b"BZh", b"\xfd7zXZ")):
        raise InvalidImage("A layer of the image is compressed with neither gzip nor zstd")
    if mark.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if mark.startswith(zstandard.FRAME_HEADER):
        return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    return file


def parse(document: bytes, shape: type[T]) -> T:
    try:
        return msgspec.convert(json.loads(document[:MAX_JSON_BYTES], object_pairs_hook=_unambiguous), shape)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise InvalidImage(f"{NO_IMAGE}: {ascii(str(error)[:300])[1:-1]}") from None


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The tools are written in Go, whose JSON reads "URLs" as "urls", and merges a repeated key."""
    checked = [key for key, _ in pairs if key.casefold() in CHECKED_KEYS]
    if len(CHECKED_KEYS.intersection(checked)) < len(checked):
        raise ValueError("a key is there twice, or in another case")
    return dict(pairs)


def read_json(path: Path) -> bytes:
    """Return a document's bytes, cut off at a size that no honest one has."""
    with path.open("rb") as file:
        return file.read(MAX_JSON_BYTES)


def blob(folder: Path, descriptor: Descriptor) -> Path:
    """Return the path at which a layout has that content."""
    return folder / "blobs" / descriptor.digest.replace(":", "/")


def _content(layer: Path, carry_on: Callable[[], None]) -> Iterator[bytes]:
    class Watched(io.FileIO):
        """Padding can keep a decompressor busy for hours in which it gives nothing back."""

        def readinto(self, buffer: Any) -> int | None:
            carry_on()
            return super().readinto(buffer)

    with io.BufferedReader(Watched(layer), 2**20) as file:
        content = decompressed(file)
        while piece := content.read(2**20):
            yield piece
