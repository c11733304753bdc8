"""An image as a folder in the OCI layout. It is untrusted, so it is checked before any tool reads it."""

import gzip
import re
import shutil
import tarfile
import zlib
from pathlib import Path
from typing import IO, Annotated, Any

import msgspec
import zstandard
from msgspec import Meta, Struct

from environments.builds.outcomes import Failed

MAX_BYTES = 10 * 2**30
MAX_FILES = 500
MAX_JSON_BYTES = 4 * 2**20
TOO_LARGE = f"The image is larger than {MAX_BYTES // 2**30} GiB"
FILE = re.compile(r"oci-layout|index\.json|blobs/sha256/[0-9a-f]{64}")
FOLDERS = (".", "blobs", "blobs/sha256")


class Descriptor(Struct):
    digest: Annotated[str, Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]
    urls: Annotated[list[str], Meta(max_length=0)] = []
    """Whoever reads the image would fetch these."""


class Index(Struct):
    manifests: tuple[Descriptor]


class Manifest(Struct):
    config: Descriptor
    layers: Annotated[list[Descriptor], Meta(max_length=MAX_FILES)]


class PlainHeader(tarfile.TarInfo):
    """An extended header is read into memory whole, whatever size it claims."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if not self.isfile() and self.size > 2**16:
            raise tarfile.ReadError("a header is too long")
        return super()._proc_member(archive)  # type: ignore[misc]


def unpack(archive: Path, folder: Path) -> None:
    """Only plain files with the layout's own names are written."""
    (folder / "blobs/sha256").mkdir(parents=True)
    try:
        with tarfile.open(archive, "r:", tarinfo=PlainHeader) as members:
            for count, member in enumerate(members):
                name = member.name.removeprefix("./")
                is_file = member.isfile() and not member.issparse() and FILE.fullmatch(name)
                if count > MAX_FILES or not (is_file or (member.isdir() and name in FOLDERS)):
                    raise Failed(f"The builder's archive has an entry that no image has: {name[:100]!a}")
                if content := members.extractfile(member):
                    with (folder / name).open("wb") as file:
                        shutil.copyfileobj(content, file, 2**20)
    except (tarfile.TarError, RecursionError) as error:
        raise Failed(f"The builder's archive cannot be read: {error}") from None
    archive.unlink()
    check(folder)


def check(folder: Path) -> None:
    """It is one image, all of it is here, and it is not too large once it is decompressed."""
    try:
        (entry,) = _read(folder / "index.json", Index).manifests
        manifest, room = _read(_blob(folder, entry), Manifest), MAX_BYTES
        _read(_blob(folder, manifest.config), dict)
        for layer in manifest.layers:
            with _blob(folder, layer).open("rb") as file:
                content = _decompressed(file)
                while piece := content.read(2**20):
                    if (room := room - len(piece)) < 0:
                        raise Failed(TOO_LARGE)
    except FileNotFoundError:
        raise Failed("A part of the image is missing") from None
    except (
        msgspec.DecodeError,
        RecursionError,
        gzip.BadGzipFile,
        EOFError,
        zlib.error,
        zstandard.ZstdError,
    ) as error:
        raise Failed(f"It is not an image that Kimo takes: {error}") from None


def _read(path: Path, shape: Any) -> Any:
    with path.open("rb") as file:
        return msgspec.json.decode(file.read(MAX_JSON_BYTES), type=shape)


def _blob(folder: Path, descriptor: Descriptor) -> Path:
    return folder / "blobs" / descriptor.digest.replace(":", "/")


def _decompressed(file: IO[bytes]) -> Any:
    mark = file.read(6)
    file.seek(0)
    if mark.startswith((b"BZh", b"\xfd7zXZ")):
        raise Failed("A layer of the image is compressed with neither gzip nor zstd")
    if mark.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    is_zstd = mark.startswith(zstandard.FRAME_HEADER)
    return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True) if is_zstd else file
