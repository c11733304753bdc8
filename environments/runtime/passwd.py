"""Edits an image's /etc/passwd and /etc/group, so that the user of a pod has an account."""

from environments.runtime.spec import USER_NAME

DISABLED_SHELLS = ("", "nologin", "false")
# What Kimo assumes of the operator's default image on Kubernetes, which it never reads.
DEFAULT_PASSWD = "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/nonexistent:/usr/sbin/nologin\n"
MAX_ID_DIGITS = 10


def with_user(passwd: str, uid: int, gid: int, home: str, shell: str) -> str:
    """Return that /etc/passwd, changed so that the user has a name, that home, and a shell."""
    entries = parse_users(passwd)
    if not (entry := next((each for each in entries if int(each[2]) == uid), None)):
        entries.append(entry := [_free_name(uid, entries), "x", str(uid), str(gid), "", "/", ""])
    if not set(home) & set(":\n"):
        entry[5] = home
    if entry[6].rpartition("/")[2] in DISABLED_SHELLS:
        entry[6] = shell
    return _format_entries(entries)


def with_group(group: str, gid: int) -> str:
    """Return that /etc/group, changed so that the group has a name."""
    entries = parse_groups(group)
    if gid not in (int(each[2]) for each in entries):
        entries.append([_free_name(gid, entries), "x", str(gid), ""])
    return _format_entries(entries)


def parse_users(passwd: str) -> list[list[str]]:
    """Return the fields of each valid line of an /etc/passwd."""
    return _parse_entries(passwd, fields=7)


def parse_groups(group: str) -> list[list[str]]:
    """Return the fields of each valid line of an /etc/group."""
    return _parse_entries(group, fields=4)


def is_id(text: str) -> bool:
    return text.isdecimal() and len(text) <= MAX_ID_DIGITS


def _parse_entries(text: str, fields: int) -> list[list[str]]:
    """Split lines at colons, and return those with that many fields whose third is a numeric id."""
    rows = (line.split(":") for line in text.splitlines())
    return [row for row in rows if len(row) == fields and is_id(row[2])]


def _format_entries(entries: list[list[str]]) -> str:
    return "".join(":".join(entry) + "\n" for entry in entries)


def _free_name(number: int, entries: list[list[str]]) -> str:
    """Return a name for a new user or group with that id. The id is appended if the usual name is taken."""
    name = USER_NAME if number else "root"
    return f"{name}{number}" if any(each[0] == name for each in entries) else name
