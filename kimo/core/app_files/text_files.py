"""Finding and decoding the user's text files."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from kimo.core.app_files.errors import InvalidFile

DEFINITION_NAMES = ("kimo.yaml", "kimo.yml", "kimo.json")


def find_file(folder: Path, names: Iterable[str]) -> Path | None:
    """Return the first of `names` that is a file in the folder, or None."""
    return next((folder / name for name in names if (folder / name).is_file()), None)


def read_text(file: Path) -> str:
    """Return the file's text with Unix line ends. Raise InvalidFile if it is not UTF-8, UTF-16 or UTF-32."""
    return decode(file.read_bytes(), str(file))


def decode(content: str | bytes, filename: str) -> str:
    """Return UTF-8, UTF-16 or UTF-32 as text with Unix line ends, or raise InvalidFile with the bad line."""
    if isinstance(content, str):
        content = ("\ufeff" + content.removeprefix("\ufeff")).encode(errors="surrogatepass")
    try:
        # This is how json.loads decodes bytes. The function is undocumented, and has no documented equal.
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidFile(f"{filename}, line {line}: This is not Unicode. Save the file as UTF-8.") from None
    return re.sub(r"\r\r?\n|\r", "\n", text)
