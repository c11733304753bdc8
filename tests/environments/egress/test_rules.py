"""Tests of what a value of `egress` means."""

import pytest
from rest_framework.serializers import ValidationError

from environments.catalog.fields import EgressField
from environments.runtime import egress


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (
            [" PyPI.org. ", "*.Example.com", "1.1.1.1", "pypi.org"],
            ["*.example.com", "1.1.1.1/32", "pypi.org"],
        ),
        (["*", "!8.8.8.9/24"], ["!8.8.8.0/24", "*"]),
        (["*"], True),
        ([], False),
    ],
)
def test_a_list_is_normalized(given, stored):
    assert EgressField().to_internal_value(given) == stored


@pytest.mark.parametrize(
    "entry",
    [
        *("https://pypi.org", "pypi.org:443", "pypi.org/simple", "a.*.org", "*pypi.org", "*.*.org", "*.", ""),
        *("localhost", "1.2.3", "0x7f.1", "bücher.example", "!pypi.org", "!8.8.8.8", "fe80::1%eth0", None),
        *("a" * 64 + ".org", "a." * 127 + "org", "pypi.org\nevil.org"),
    ],
)
def test_an_entry_that_is_no_name_or_cidr_is_rejected(entry):
    with pytest.raises(ValidationError):
        EgressField().to_internal_value([entry])


@pytest.mark.parametrize(
    ("asked", "limit", "beyond", "in_force"),
    [
        (("a.org", "8.8.8.0/24"), True, [], ("8.8.8.0/24", "a.org")),
        (("10.0.0.0/8", "a.org"), True, ["10.0.0.0/8"], ("a.org",)),
        (("10.1.0.0/16",), ("10.0.0.0/8",), [], ("10.1.0.0/16",)),
        (("8.8.8.0/24",), ("8.8.8.0/25", "8.8.8.128/25"), [], ("8.8.8.0/24",)),
        (("*.b.a.org", "a.org", "xa.org"), ("*.a.org",), ["a.org", "xa.org"], ("*.b.a.org",)),
        (("*.a.org",), ("b.a.org",), ["*.a.org"], ("b.a.org",)),
        (True, ("a.org", "10.0.0.0/8"), ["*"], ("a.org",)),
        (True, ("!8.0.0.0/8", "*"), [], ("!8.0.0.0/8", "*")),
        (("8.8.8.8/32", "a.org"), ("!8.0.0.0/8", "*"), ["8.8.8.8/32"], ("!8.0.0.0/8", "a.org")),
        (("a.org",), False, ["a.org"], False),
        (False, ("!8.0.0.0/8", "*"), [], False),
    ],
)
def test_a_session_gets_no_more_than_its_limit(asked, limit, beyond, in_force):
    assert (egress.find_beyond(asked, limit), egress.intersect(asked, limit)) == (beyond, in_force)
