"""A workload can write anything in place of a cell's frames and results."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from environments.compat.e2b.interpreter import _dump_result
from environments.interpreter import decoding
from environments.interpreter.program import frames
from environments.runs.admin.results import present

json_values = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
)
tables = st.fixed_dictionaries(dict.fromkeys(["columns", "index", "rows", "total_rows"], json_values))
mime_types = st.sampled_from(["text/plain", "text/html", "image/png", "image/svg+xml", frames.TABLE_TYPE])


def line(data):
    return b'{"format": 1, "is_main": true, "data": %s}\n' % data


@pytest.mark.parametrize("cut", range(0, 30, 2))
def test_frames_are_read_whole_wherever_the_stream_is_cut(cut):
    data = b"".join(frames.encode(*each) for each in [(frames.STDOUT, b"abc"), (frames.COUNT, b"7")] * 2)
    first = decoding.read_frames(data[:cut])
    second = decoding.read_frames(data[first.size :])
    assert (first.stdout + second.stdout, first.size + second.size) == (b"abcabc", len(data))


def test_data_that_is_no_frame_is_stdout_and_a_forged_frame_is_ignored():
    forged = frames.encode(frames.COUNT, b"9" * 20) + frames.encode(frames.EXCEPTION, b'{"name": 1}')
    found = decoding.read_frames(forged + b"python3: no such version\n")
    assert (found.execution_count, found.exception, found.stdout) == (
        None,
        None,
        b"python3: no such version\n",
    )


@pytest.mark.parametrize(
    "data",
    [
        b"[]",
        b'{"a": NaN}',
        b'{"a": 1e999}',
        b'{"a": "\\ud800"}',
        b'{"a": "\xff"}',
        b'{"a": %s}' % (b"[" * 100 + b"]" * 100),
        b'{"a": %s}' % (b"[" * 100_000),
        b'{"a": [%s[]]}' % (b"[]," * decoding.MAX_CONTAINERS),
    ],
    ids=range(8),
)
def test_a_result_that_could_not_be_sent_on_is_replaced(data):
    results = decoding.ResultReader().feed(line(data) + line(b'{"a": 1}') + b'{"cut off')
    assert [each.data for each in results] == [{"text/plain": decoding.UNREADABLE}, {"a": 1}]


def test_results_past_the_limit_are_left_out():
    reader = decoding.ResultReader()
    assert sum(len(list(reader.feed(b"\n" * 600))) for _ in range(3)) == frames.MAX_RESULTS


@given(st.dictionaries(mime_types, json_values | tables))
def test_any_bundle_can_be_shown_and_sent_to_the_sdk(bundle):
    assert present(bundle).get("image", "data:image/").startswith("data:image/")
    json.dumps(_dump_result(decoding.CellResult(1, bundle, is_main=True)))
