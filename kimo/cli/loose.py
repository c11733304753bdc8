"""From a file as people and Windows save it, to text that a YAML parser takes. Lines keep their numbers."""

import json
import re
from pathlib import Path

from kimo.cli.errors import Failure

JSON_COMMENT = r"//[^\n]*|/\*.*?\*/"
# Possessive, so that a file of comments is not tried in every way that it could be split.
LOOKS_LIKE_JSON = re.compile(rf"(?:\s+|#[^\n]*|{JSON_COMMENT})*+[{{\[]", re.DOTALL)
JSON_TOKEN = re.compile(
    rf"""(?P<double>"(?:[^"\\\n]|\\[^\n])*+")
    |(?P<single>'(?:[^'\n]|'')*+')
    |(?P<comment>{JSON_COMMENT}|\#[^\n]*)
    |(?P<open>["']|/\*)
    |(?P<space>[^\S\n])
    |\w(?:[\w./@\#-]|:/+)*""",
    re.DOTALL | re.VERBOSE,
)
OPENS_A_BLOCK = re.compile(r"[^#]*(^|[:-])\s+(&\S+\s+)?[|>][+-]?\s*(#.*)?")
FENCED = re.compile(r"(\s*)```\w*+ *(\n.*)```", re.DOTALL)
NO_BREAK_SPACE = "\xa0"
NO_BREAK_AFTER_KEY = re.compile(r"^((?:- +)?[\w.-]+:|-) *\xa0[ \xa0]*")


class Fault(Exception):
    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause


def as_yaml(raw: bytes) -> str:
    text = decoded(raw)
    if fenced := FENCED.fullmatch(text.rstrip()):  # As it is copied from a page or a chat.
        text = fenced[1] + fenced[2]
    return _from_json(text) if LOOKS_LIKE_JSON.match(text) else _reindented(text)


def read_text(file: Path) -> str:
    """Return the text of a file with Unix line ends, or raise an error that names the file and the line."""
    try:
        return decoded(file.read_bytes())
    except Fault as fault:
        raise Failure(f"{file}, line {fault.line}: {fault.cause}") from None


def decoded(raw: bytes) -> str:
    encoding = json.detect_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise Fault(line, f"This is not {error.encoding.upper()} text. Save the file as UTF-8.") from None
    # Ctrl-Z is how DOS ended a file, and a BOM begins each of several that were joined.
    return re.sub(r"\r\r?\n|\r", "\n", text).replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\x1a")


def _from_json(text: str) -> str:
    """YAML has JSON's brackets, and allows trailing commas and bare words. It lacks the rest."""

    def rewrite(token: re.Match[str]) -> str:
        try:
            match token.lastgroup:
                case "double":
                    return _quoted(json.loads(token[0], strict=False))
                case "comment" | "space":
                    return " " + "\n" * token[0].count("\n")
                case "open":
                    cause = f"This {token[0]} is not closed. In a string, write a line's end as \\n."
                case _:
                    return token[0]
        except ValueError:
            cause = "A backslash here begins no escape. Write \\\\ for each, or in a path, /."
        raise Fault(text.count("\n", 0, token.start()) + 1, cause)

    return JSON_TOKEN.sub(rewrite, text)


def _quoted(value: str) -> str:
    return '"' + re.sub(r'[^ -~]|["\\]', lambda found: f"\\U{ord(found[0]):08x}", value) + '"'


def _reindented(text: str) -> str:
    """With spaces for the tabs and no-break spaces that indent it. A block of text keeps its own."""
    lines = text.split("\n")
    uses_spaces = any(re.match(r" +[^\s#]", line) for line in lines)
    block_opener, block_indent = None, ""
    for index, line in enumerate(lines):
        if not (content := line.lstrip(f" \t{NO_BREAK_SPACE}")):
            is_of_block = block_opener is not None and block_indent and line.startswith(block_indent)
            lines[index] = _spaces(block_indent) + line[len(block_indent) :] if is_of_block else ""
            continue
        indent = line[: -len(content)]
        if block_opener is not None and not block_indent and len(_spaces(indent)) > block_opener:
            block_indent = indent
        if block_indent and line.startswith(block_indent):
            indent = block_indent
        elif "\t" in indent and uses_spaces and not content.startswith("#"):
            raise Fault(index + 1, "This line is indented with a tab, and others with spaces. Use spaces.")
        else:
            keys_begin = len(_spaces(indent)) + len(content) - len(re.sub(r"^(- +)+(?![|>])", "", content))
            line = indent + (content := NO_BREAK_AFTER_KEY.sub(r"\1 ", content))
            block_opener, block_indent = keys_begin if OPENS_A_BLOCK.fullmatch(content) else None, ""
        lines[index] = _spaces(indent) + line[len(indent) :]
    return "\n".join(lines).removesuffix("\n") + "\n"


def _spaces(indent: str) -> str:
    return indent.replace("\t", "  ").replace(NO_BREAK_SPACE, " ")
