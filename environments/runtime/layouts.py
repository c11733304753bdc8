"""Reads images in the OCI layout. They are untrusted, so they are checked here before any tool reads them."""

import gzip
import hashlib
import io
import json
import posixpath
import re
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import zstandard
from msgspec import Meta, Struct

from environments.runtime.spec import MAX_IMAGE_VOLUMES, registry_of
from kimo.core.errors import Invalid

T = TypeVar("T")
MAX_BYTES = 10 * 2**30
MAX_FILES = 500
MAX_JSON_BYTES = 4 * 2**20
MAX_PATH_CHARACTERS = 4096
TOO_LARGE = f"The image is larger than {MAX_BYTES // 2**30} GiB"
INVALID_IMAGE = "It is not a valid image"
CHECKED_KEYS = {"config", "digest", "layers", "manifests", "size", "urls"}
LAYOUT_FILE = re.compile(r"oci-layout|index\.json|blobs/sha256/[0-9a-f]{64}")
LAYOUT_FOLDERS = (".", "blobs", "blobs/sha256")
MAX_TAR_HEADER_BYTES = 2**16
# tarfile keeps every entry's names and PAX records in memory, each with a copy of the global records.
MAX_TAR_METADATA_BYTES = 2**28
PAX_RECORD_OVERHEAD_BYTES = 100
NAME_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
IMAGE_NAME = re.compile(
    rf"(?P<path>{NAME_PART}(?:/{NAME_PART})*)(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>sha256:[0-9a-f]{{64}}))?",
    re.ASCII,
)


class InvalidImage(Invalid):
    """An image, or its name, is invalid or unsupported."""


class Platform(Struct):
    os: str = ""
    architecture: str = ""


class Descriptor(Struct):
    digest: Annotated[str, Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]
    urls: Annotated[list[str], Meta(max_length=0)] = []
    """Must be empty, since any tool that reads the image would fetch these URLs."""
    size: Annotated[int, Meta(ge=0)] = 0
    platform: Platform | None = None

    @property
    def hex(self) -> str:
        return self.digest.removeprefix("sha256:")


class LayoutIndex(Struct):
    """A layout's index.json, which must list exactly one image."""

    manifests: tuple[Descriptor]


class PlatformIndex(Struct):
    """The document that a tag points to. It has `manifests` only if it is a multi-platform index."""

    manifests: list[Descriptor] | None = None


class ImageManifest(Struct):
    config: Descriptor
    layers: Annotated[list[Descriptor], Meta(max_length=MAX_FILES)]


class DeclaredVolumes(Struct, rename="pascal"):
    volumes: dict[str, Any] | None = None


class VolumesDocument(Struct):
    """The part of an image's config that declares its VOLUME folders."""

    config: DeclaredVolumes | None = None


class GuardedTarInfo(tarfile.TarInfo):
    """The `tarinfo` class for untrusted archives. It rejects metadata that tarfile would read without limit.

    That is an oversized PAX or GNU long-name header, and a sparse map that is stored outside the header.
    It overrides two private methods, because no public hook sees every header: recent patch releases
    never call `frombuf`, and call `fromtarfile` only for the first of an entry's chained headers.
    """

    def __init__(self, name: str = "") -> None:
        """Raise ReadError if tarfile lacks a method that is overridden here, so the guard fails closed."""
        if not all(hasattr(tarfile.TarInfo, hook) for hook in ("_proc_member", "_proc_gnusparse_10")):
            raise tarfile.ReadError("Kimo cannot read archives safely with this version of Python")
        super().__init__(name)

    def _proc_member(self, archive: Any) -> Any:
        """Read the entry, or raise ReadError if its header or the archive's metadata so far is too large."""
        if self.type == tarfile.GNUTYPE_SPARSE or (not self.isfile() and self.size > MAX_TAR_HEADER_BYTES):
            raise tarfile.ReadError("a header is too long")
        entry = super()._proc_member(archive)  # type: ignore[misc]
        records = sum(
            PAX_RECORD_OVERHEAD_BYTES + len(key + value) for key, value in entry.pax_headers.items()
        )
        archive.metadata_bytes = (
            getattr(archive, "metadata_bytes", 0) + records + len(entry.name + entry.linkname)
        )
        if archive.metadata_bytes > MAX_TAR_METADATA_BYTES:
            raise tarfile.ReadError(f"its headers hold more than {MAX_TAR_METADATA_BYTES // 2**20} MiB")
        return entry

    def _proc_gnusparse_10(self, *_: Any) -> None:
        """Raise ReadError instead of reading a sparse map of format 1.0, which can be of any length."""
        raise tarfile.ReadError("it has a sparse file")


def unpack(archive: Path, folder: Path) -> None:
    """Extract a builder's OCI archive into `folder`, and delete the archive.

    Raises InvalidImage for any entry other than the regular files and folders that a layout has.
    """
    (folder / "blobs/sha256").mkdir(parents=True)
    try:
        with tarfile.open(archive, "r:", tarinfo=GuardedTarInfo) as members:
            for count, member in enumerate(members):
                name = member.name.removeprefix("./")
                is_file = member.isfile() and not member.issparse() and LAYOUT_FILE.fullmatch(name)
                if count > MAX_FILES or not (is_file or (member.isdir() and name in LAYOUT_FOLDERS)):
                    raise InvalidImage(f"The builder's archive has an unexpected entry: {name[:100]!a}")
                if content := members.extractfile(member):
                    with (folder / name).open("wb") as file:
                        shutil.copyfileobj(content, file, 2**20)
    except (tarfile.TarError, RecursionError) as error:
        raise InvalidImage(f"The builder's archive cannot be read: {error}") from None
    archive.unlink()


def check_image(folder: Path, check_can_continue: Callable[[], None]) -> None:
    """Raise InvalidImage unless the layout has one complete image that is not too large when decompressed.

    `check_can_continue` is called before each read, and may raise to stop the work.
    """
    try:
        manifest, bytes_left = read_manifest(folder), MAX_BYTES
        blob_path(folder, manifest.config).stat()
        if sum(blob_path(folder, layer).stat().st_size for layer in manifest.layers) > MAX_BYTES:
            raise InvalidImage(TOO_LARGE)
        for layer in manifest.layers:
            for chunk in _read_layer(blob_path(folder, layer), check_can_continue):
                if (bytes_left := bytes_left - len(chunk)) < 0:
                    raise InvalidImage(TOO_LARGE)
    except FileNotFoundError:
        raise InvalidImage("A part of the image is missing") from None
    except (gzip.BadGzipFile, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise InvalidImage(f"{INVALID_IMAGE}: {error}") from None


def verify_digests(folder: Path) -> None:
    """Raise InvalidImage unless each blob has the digest that names it. Layers are shared by that name."""
    for path in (folder / "blobs/sha256").iterdir():
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != path.name:
                raise InvalidImage("A part of the image does not have its digest")


def read_manifest(folder: Path) -> ImageManifest:
    """Return the manifest of a layout's only image."""
    (entry,) = parse(read_json(folder / "index.json"), LayoutIndex).manifests
    return parse(read_json(blob_path(folder, entry)), ImageManifest)


def read_volumes(folder: Path) -> tuple[str, ...]:
    """Return the VOLUME folders of a layout's only image, as `parse_volumes` does."""
    return parse_volumes(read_json(blob_path(folder, read_manifest(folder).config)))


def parse_volumes(document: bytes) -> tuple[str, ...]:
    """Return the VOLUME folders in an image's config, as `clean_volumes` does. Raises InvalidImage."""
    # `parse` would refuse a config that has a label such as "Size", which is harmless here.
    try:
        config = msgspec.json.decode(document[:MAX_JSON_BYTES], type=VolumesDocument).config
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise InvalidImage(f"{INVALID_IMAGE}: its config is malformed") from None
    return clean_volumes((config.volumes if config else None) or {})


def clean_volumes(declared: Iterable[str]) -> tuple[str, ...]:
    """Return an image's VOLUME folders as sorted absolute paths.

    It leaves out `/` and unusable paths, and stops at one more than MAX_IMAGE_VOLUMES.
    """
    usable = (each for each in declared if each.isprintable() and len(each) < MAX_PATH_CHARACTERS)
    folders = {posixpath.normpath(f"/{each.strip('/')}") for each in usable} - {"/"}
    return tuple(sorted(folders)[: MAX_IMAGE_VOLUMES + 1])


def choose_platform(document: bytes, architecture: str, name: str) -> str | None:
    """Return the digest of an index's image for that architecture, or None if the document is no index.

    Raises InvalidImage, which mentions `name`, if the index has no such image.
    """
    if (choices := parse(document, PlatformIndex).manifests) is None:
        return None
    for choice in choices:
        if choice.platform == Platform("linux", architecture):
            return choice.digest
    raise InvalidImage(f"{name} has no image for linux/{architecture}")


def split_name(image: str) -> tuple[str, str]:
    """Return an image's repository in full, and its `:tag` or `@digest`. Raises InvalidImage."""
    host = registry_of(image)
    if not (name := IMAGE_NAME.fullmatch(image.removeprefix(f"{host}/"))):
        raise InvalidImage(f"{image} is not a valid image name")
    host = "docker.io" if host == "index.docker.io" else host.lower()
    path = f"library/{name['path']}" if host == "docker.io" and "/" not in name["path"] else name["path"]
    return f"{host}/{path}", f"@{name['digest']}" if name["digest"] else f":{name['tag'] or 'latest'}"


def open_decompressed(file: Any) -> Any:
    """Return a reader of the tar in a gzip, zstd or plain layer. Raises InvalidImage for bzip2 or xz."""
    magic = file.peek(6)
    if magic.startswith((b"BZh", b"\xfd7zXZ")):
        raise InvalidImage("A layer of the image is compressed with neither gzip nor zstd")
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if magic.startswith(zstandard.FRAME_HEADER):
        return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    return file


def parse(document: bytes, struct_type: type[T]) -> T:
    """Decode an image's JSON document. Raises InvalidImage if it is malformed, ambiguous or too long."""
    try:
        decoded = json.loads(document[:MAX_JSON_BYTES], object_pairs_hook=_reject_ambiguous_keys)
        return msgspec.convert(decoded, struct_type)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise InvalidImage(f"{INVALID_IMAGE}: {ascii(str(error)[:300])[1:-1]}") from None


def _reject_ambiguous_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object's pairs as a dict. Raises ValueError if a checked key repeats or has capitals.

    The image tools are written in Go, whose JSON decoder reads "URLs" as "urls" and merges repeated keys.
    """
    checked = [key for key, _ in pairs if key.casefold() in CHECKED_KEYS]
    if len(CHECKED_KEYS.intersection(checked)) < len(checked):
        raise ValueError("a key is there twice, or in another case")
    return dict(pairs)


def read_json(path: Path) -> bytes:
    """Return a JSON file's bytes, cut off at a size that no legitimate document reaches."""
    with path.open("rb") as file:
        return file.read(MAX_JSON_BYTES)


def blob_path(folder: Path, descriptor: Descriptor) -> Path:
    return folder / "blobs" / descriptor.digest.replace(":", "/")


def _read_layer(layer: Path, check_can_continue: Callable[[], None]) -> Iterator[bytes]:
    """Yield a layer's decompressed bytes, calling `check_can_continue` before each read from the disk."""

    class InterruptibleFile(io.FileIO):
        """Checks on reads of input, since padding can keep a decompressor busy for hours with no output."""

        def readinto(self, buffer: Any) -> int | None:
            check_can_continue()
            return super().readinto(buffer)

    with io.BufferedReader(InterruptibleFile(layer), 2**20) as file:
        content = open_decompressed(file)
        while chunk := content.read(2**20):
            yield chunk
