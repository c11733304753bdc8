"""The limits on an archive's headers rest on private hooks of `tarfile`. These fail if Python moves them."""

import io
import tarfile

import pytest

from environments.snapshots.archives import ArchiveTree
from kimo.core.errors import Invalid

SPARSE = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0", "GNU.sparse.realsize": "0"}


def archive_with(pax_headers):
    header = tarfile.TarInfo("file")
    header.pax_headers = pax_headers
    return io.BytesIO(header.tobuf(tarfile.PAX_FORMAT) + bytes(2 * tarfile.BLOCKSIZE))


def test_a_short_extended_header_is_read():
    (part, _), _ = ArchiveTree([archive_with({"comment": "short"})]).frames()
    assert [entry.name for entry in part.entries] == ["file"]


@pytest.mark.parametrize(
    ("pax_headers", "message"),
    [({"comment": "x" * 2**17}, "too long"), (SPARSE, "sparse file")],
    ids=["long-extended-header", "sparse-map"],
)
def test_a_header_that_could_fill_memory_is_rejected(pax_headers, message):
    with pytest.raises(Invalid, match=message):
        ArchiveTree([archive_with(pax_headers)])
