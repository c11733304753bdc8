"""The guard on untrusted tar headers overrides private methods of tarfile. These fail if it stops working."""

import io
import tarfile

import pytest

from environments.runtime.layouts import MAX_TAR_HEADER_BYTES, GuardedTarInfo

LONG = "x" * 2 * MAX_TAR_HEADER_BYTES
END = bytes(2 * tarfile.BLOCKSIZE)


def header(format=tarfile.PAX_FORMAT, **fields):
    """Return the header blocks of one entry, with any extended headers that its fields need."""
    member = tarfile.TarInfo("file")
    for name, value in fields.items():
        setattr(member, name, value)
    return member.tobuf(format)


def read_names(content, mode, tarinfo=GuardedTarInfo):
    with tarfile.open(fileobj=content, mode=mode, tarinfo=tarinfo) as archive:
        return archive.getnames()


def sparse_entry():
    """Return an entry in the PAX sparse format 1.0, whose map is in its data."""
    sparse_map = (b"40000\n" + b"0\n0\n" * 40000).ljust(2**18, b"\0")
    version = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}
    return header(size=len(sparse_map), pax_headers=version) + sparse_map


SMALL_PAX_HEADER = header(pax_headers={"comment": "small"})[: -tarfile.BLOCKSIZE]
SMALL_LONG_NAME_HEADER = header(tarfile.GNU_FORMAT, name="x" * 200)[: -tarfile.BLOCKSIZE]
REJECTED = {
    "pax": (header(pax_headers={"comment": LONG}), "header is too long"),
    "global pax": (tarfile.TarInfo.create_pax_global_header({"comment": LONG}) + header(), "too long"),
    "long name": (header(tarfile.GNU_FORMAT, name=LONG), "header is too long"),
    "long link": (header(tarfile.GNU_FORMAT, type=tarfile.SYMTYPE, linkname=LONG), "header is too long"),
    "old sparse": (header(tarfile.GNU_FORMAT, type=tarfile.GNUTYPE_SPARSE), "header is too long"),
    "sparse 0.1": (header(pax_headers={"GNU.sparse.map": "0,0," * MAX_TAR_HEADER_BYTES + "0,0"}), "too long"),
    "sparse 1.0": (sparse_entry(), "sparse file"),
}


@pytest.mark.parametrize("mode", ["r:", "r|"])
@pytest.mark.parametrize(
    "before",
    [b"", header(), SMALL_PAX_HEADER, SMALL_LONG_NAME_HEADER],
    ids=["first", "after an entry", "after a pax header", "after a long name"],
)
@pytest.mark.parametrize("case", REJECTED)
def test_unbounded_metadata_is_rejected_before_it_is_read(case, before, mode):
    entry, message = REJECTED[case]
    assert read_names(io.BytesIO(before + entry + END), mode, tarfile.TarInfo)  # Only the guard objects.
    content = io.BytesIO(before + entry + END)
    with pytest.raises(tarfile.ReadError, match=message):
        read_names(content, mode)
    assert content.tell() < MAX_TAR_HEADER_BYTES


@pytest.mark.parametrize("mode", ["r:", "r|"])
@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_long_names_and_large_files_are_read(format, mode):
    name, size = "folder/" * 500 + "file", 2 * MAX_TAR_HEADER_BYTES
    content = io.BytesIO(header(format, name=name, size=size) + bytes(size) + header() + END)
    assert read_names(content, mode) == [name, "file"]


@pytest.mark.parametrize("hook", ["_proc_member", "_proc_gnusparse_10"])
def test_no_archive_is_read_if_tarfile_lacks_a_hook(monkeypatch, hook):
    monkeypatch.delattr(tarfile.TarInfo, hook)
    with pytest.raises(tarfile.ReadError, match="this version of Python"):
        read_names(io.BytesIO(header() + END), "r:")


@pytest.mark.parametrize("mode", ["r:", "r|"])
@pytest.mark.parametrize("is_global", [True, False], ids=["global records", "records of each entry"])
def test_small_headers_that_add_up_are_rejected(is_global, mode, monkeypatch):
    monkeypatch.setattr("environments.runtime.layouts.MAX_TAR_METADATA_BYTES", 2**20)
    records = {f"k{number}": "" for number in range(1000)}
    first = tarfile.TarInfo.create_pax_global_header(records) if is_global else b""
    entry = header() if is_global else header(pax_headers=records)

    assert len(read_names(io.BytesIO(first + entry * 2 + END), mode)) == 2
    with pytest.raises(tarfile.ReadError, match="headers hold more than 1 MiB"):
        read_names(io.BytesIO(first + entry * 20 + END), mode)
