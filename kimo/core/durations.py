import math
import re

YEAR_S = 365 * 86400
UNITS = {
    **dict.fromkeys(["ms", "millisecond", "milliseconds"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
    **dict.fromkeys(["w", "week", "weeks"], 604800),
}
NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
PART = re.compile(rf"({NUMBER})\s*([a-z]+)[\s,]*")
# Months and years have no fixed length, so an M counts only after the T.
ISO_8601 = re.compile(rf"p((?:{NUMBER}[wd])*)(?:t((?:{NUMBER}[hms])+))?")
CLOCK = re.compile(r"(\d+):([0-5]\d):([0-5]\d)")


def parse_duration(value: object) -> float:
    """Return the seconds in a number or in "1h30m", "90 min", "PT2H" or "01:30:00", or raise ValueError."""
    text = str(value).strip().lower()
    seconds = _parse_seconds(text) if len(text) <= 64 else None
    if seconds is None or not math.isfinite(seconds):
        raise ValueError(f'{text[:64]!r} is not a duration. Write seconds, or "90s", "1h30m" or "PT2H".')
    return seconds


def _parse_seconds(text: str) -> float | None:
    """Return the seconds that lower-case text stands for, or None if it is not a duration."""
    if re.fullmatch(rf"-?{NUMBER}(e[+-]?\d+)?", text):
        return float(text)
    if clock := CLOCK.fullmatch(text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    if iso := ISO_8601.fullmatch(text):
        text = iso[1] + (iso[2] or "")
    parts = PART.findall(text)
    if not parts or PART.sub("", text) or any(unit not in UNITS for _, unit in parts):
        return None
    return sum(float(number) * UNITS[unit] for number, unit in parts)
