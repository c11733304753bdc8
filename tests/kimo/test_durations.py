import pytest

from kimo.core.durations import parse_duration

SPELLINGS = {"2h": 7200, "1h30m": 5400, "90 min": 5400, "1.5H": 5400, "1d": 86400, "PT2H": 7200, 45: 45}
SPELLINGS |= {" 45 ": 45, "1 hour, 30 minutes": 5400, "01:30:00": 5400, "P1DT1M": 86460, "500ms": 0.5}


@pytest.mark.parametrize(("text", "seconds"), SPELLINGS.items())
def test_common_spellings_of_a_duration_are_parsed(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "soon", "1 fortnight", "P1M", "1h30", "1e999", True, None, [], "9" * 100]
)
def test_an_invalid_duration_is_rejected(text):
    with pytest.raises(ValueError, match="is not a duration"):
        parse_duration(text)
