"""Request bodies that are read from YAML or JSON, with the line of each field for error messages.

Every value stays the text that was typed, since the API parses numbers and booleans from text. So `no`,
`1:30`, `0755` and `3.10` are never converted. JSON goes through the YAML parser too: that gives lines, which
JSON parsers do not, and it accepts trailing commas, single quotes and bare keys.
"""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from kimo.core.app_files.errors import InvalidFile
from kimo.core.app_files.text_files import decode

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 16
MAX_VALUES = 50_000
LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
NULLS = ("", "~", "null", "Null", "NULL")
TEXT_MAPPINGS = ("env", "secret_env", "files")
# As in Compose, an x- field exists only for its anchor. $schema is for editors.
IGNORED_FIELDS = ("x-", "$schema")

JSON_COMMENT = r"\#[^\n]*|//[^\n]*|/\*.*?(?:\*/|\Z)"
JSON_START = re.compile(rf"(?:\s+|{JSON_COMMENT})*+[{{\[]", re.DOTALL)
# The first alternatives skip single-quoted strings and bare words, in which // starts no comment.
JSON_TOKEN = re.compile(
    rf"""'[^'\n]*'|\w(?:[\w./@#-]|:/+)*|(?P<string>"(?:[^"\\]|\\.)*+"?|')|(?P<blank>{JSON_COMMENT}|\t)""",
    re.DOTALL,
)
BLOCK_SCALAR_HEADER = re.compile(r"[^#]*[:-]\s+(&\S+\s+)?[|>][+-]?\s*(#.*)?")
UNSPACED_COMMENT = re.compile(r"\s*#\S")
CURLY_QUOTES = ("\u201c", "\u201d", "\u201e", "\u2018")

QUOTE_HINT = "Put the value in quotes."
# The likely fix for a syntax error, by a pattern for the parser's message, a line break and the faulty line.
HINTS = {
    r"\n *\t": "This line is indented with a tab, and others with spaces. Use spaces.",
    r"\xa0": "This line has a no-break space (U+00A0). Use ordinary spaces.",
    r"\n```": "Remove the Markdown code fence.",
    "mapping values|expected ':'": "Check the indentation, write `name: value`, and quote a value with `: `.",
    "expected key": "Check the indentation and the quotes.",
    "expected ','": "Look for a missing comma or bracket.",
    "cannot start any token|expected alphabetic": QUOTE_HINT,
    "undefined alias": "Define the anchor above it, or put the value in quotes.",
    "unknown escape": "Use single quotes around a backslash.",
    "end of stream": "A quote is not closed.",
    "document start": "Put several definitions in a list, or in YAML, put `---` between them.",
}


@dataclass
class Document:
    """The fields of one request body, from the file `source`. Paths in them are relative to `folder`."""

    source: str
    folder: Path | None
    """None for text that was typed or uploaded by itself, which may name no file."""
    fields: dict[str, Any]
    lines: dict[str, int]
    """The line of each field, by its dotted path. Empty if the fields were not read from a file."""
    boundary: Path | None = None
    """The root of a cloned repository or an uploaded archive. The fields may name no file outside it."""
    boundary_name: str = ""
    """What messages call the boundary: "repository" or "archive"."""

    def error_at(self, path: str, message: str) -> InvalidFile:
        """Return an error with the file and line of the field at the dotted `path`, or else of its parent."""
        nearest = path
        while nearest and nearest not in self.lines:
            nearest = nearest.rpartition(".")[0]
        label = "" if path in ("", "body") else f"{path}: "
        line = f", line {self.lines[nearest]}" if self.lines else ""
        return InvalidFile(f"{self.source}{line}: {label}{message}")

    def explain(self, fields: Mapping[str, Any]) -> list[str]:
        """Return a message with the file and line for each field that a serializer has rejected.

        `fields` is the serializer's nested `errors`, or the API's flat form, which has dotted paths.
        """
        return [self.error_at(path, message).message for path, message in _flatten_errors(fields, ())]


def _flatten_errors(errors: Any, path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yield the dotted path and the joined messages of each field in a serializer's nested errors."""
    if isinstance(errors, str):
        yield ".".join(path), errors
    elif isinstance(errors, Mapping):
        for key, inner in errors.items():
            yield from _flatten_errors(inner, path if key == "non_field_errors" else (*path, str(key)))
    elif errors and all(isinstance(each, str) for each in errors):
        yield ".".join(path), " ".join(errors)
    else:
        yield from _flatten_errors(dict(enumerate(errors)), path)


class LineError(Exception):
    """A problem on one line of the text. `_parse_all` adds the file's name."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def read_all(source: str, *, list_key: str = "") -> list[Document]:
    """Return a Document for each YAML document or list item of a file, or of standard input for `-`.

    The list may be the value of `list_key`. Raise InvalidFile, with the line, if it is invalid or empty.
    """
    name = "standard input" if source == "-" else source
    with nullcontext(sys.stdin.buffer) if source == "-" else Path(source).open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    return _parse_all(content, name, Path(source).parent, list_key)


def read_one(source: str, *, list_key: str = "") -> Document:
    """Return the only Document of a file. Raise InvalidFile if it is invalid, or has none or several."""
    return _get_only(read_all(source, list_key=list_key))


def parse_one(text: str | bytes, name: str, *, list_key: str = "") -> Document:
    """Return the only Document in typed text, or in the bytes of an uploaded file. Messages call it `name`.

    Raise InvalidFile if the text is invalid, or has no definition or several. No file is read.
    """
    return _get_only(_parse_all(text, name, None, list_key))


def to_yaml(fields: Mapping[str, Any]) -> str:
    """Return the fields as YAML, in their order, for a person to edit and `parse_one` to read again."""
    plain = json.loads(json.dumps(fields, default=str))  # This leaves no subclass or shared value to tag.
    return yaml.dump(plain, Dumper=ReadableDumper, sort_keys=False, allow_unicode=True, width=MAX_BYTES)


class ReadableDumper(yaml.SafeDumper):
    """Writes text of several lines as a block, and quotes text that would not be read back as it is."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        if value.startswith(CURLY_QUOTES) or not value.replace("\n", "").isprintable():
            style = '"'
        elif "\n" in value:
            style = "|"
        return super().represent_scalar(tag, value, style)


def _parse_all(content: str | bytes, name: str, folder: Path | None, list_key: str) -> list[Document]:
    """Return a Document for each definition in the content. Raise InvalidFile if it is invalid or empty."""
    if len(content) > MAX_BYTES:
        raise InvalidFile(f"{name} is too large. It can be {MAX_BYTES // 2**20} MiB at most.")
    documents, converter = [], NodeConverter()
    try:
        for root in _parse(decode(content, name)):
            for node in converter.list_definitions(root, list_key):
                lines: dict[str, int] = {}
                fields = converter.to_dict(node, (), lines)
                documents.append(Document(name, folder, fields, lines))
    except LineError as error:
        raise InvalidFile(f"{name}, {error}") from None
    if not documents:
        raise InvalidFile(f"{name} defines nothing.")
    return documents


def _get_only(documents: list[Document]) -> Document:
    """Return the first of the documents, or raise InvalidFile if there is a second."""
    if len(documents) > 1:
        raise documents[1].error_at("", "Only one definition can be given, and a second begins here.")
    return documents[0]


def _parse(text: str) -> list[yaml.Node]:
    """Return the root node of each non-empty document in YAML or JSON text, or raise LineError."""
    if JSON_START.match(text):
        text = JSON_TOKEN.sub(_json_token_to_yaml, text)
    elif not re.search(r"(?m)^ +[^\s#]", text):
        text = _expand_tab_indents(text)
    text = text.removesuffix("\n") + "\n"  # A block scalar at the end then keeps its last line break.
    try:
        _check_events(text)
        return [root for root in yaml.compose_all(text, LOADER) if root.value]
    except yaml.MarkedYAMLError as error:
        raise _explain_syntax_error(error, text) from None
    except yaml.reader.ReaderError as error:
        line = text.partition(chr(error.character))[0].count("\n") + 1
        raise LineError(line, f"Remove the control character U+{error.character:04X}.") from None


def _json_token_to_yaml(token: re.Match[str]) -> str:
    """Return a match of JSON_TOKEN as YAML on the same lines: blank for a comment, re-escaped for a string.

    YAML would reject JSON's surrogate pairs, and fold some characters into spaces. Raise LineError for a
    string that is not valid JSON.
    """
    if token["blank"]:
        return " " + "\n" * token[0].count("\n")
    if not token["string"]:
        return token[0]
    try:
        escaped = json.loads(token[0]).encode("unicode_escape").decode().replace('"', r"\"")
    except ValueError:
        cause = r"A string is not closed on this line, or has a raw tab or backslash. Write \n, \t and \\."
        raise LineError(token.string.count("\n", 0, token.start()) + 1, cause) from None
    return f'"{escaped}"'


def _expand_tab_indents(text: str) -> str:
    """Return YAML with two spaces for each tab of indentation. The text of a block scalar keeps its tabs."""
    lines, block_indent, follows_header = [], "", False
    for line in text.split("\n"):
        indent = line.removesuffix(line.lstrip("\t"))
        if follows_header and line.strip():
            block_indent, follows_header = indent, False
        if block_indent and line.startswith(block_indent):
            indent = block_indent
        elif line.strip():
            block_indent, follows_header = "", bool(BLOCK_SCALAR_HEADER.fullmatch(line))
        lines.append("  " * len(indent) + line.removeprefix(indent))
    return "\n".join(lines)


def _check_events(text: str) -> None:
    """Raise LineError for text that YAML would silently read as other than it looks, or that is too large.

    This must precede `yaml.compose_all`, which recurses in C and builds a tree of any size.
    """
    rows, depth, size = dict(enumerate(text.split("\n"), 1)), 0, SizeCounter()
    for event in yaml.parse(text, LOADER):
        line = _line_of(event)
        if isinstance(event, yaml.NodeEvent):
            size.add(line, depth, values=1)
        if getattr(event, "tag", None):
            raise LineError(line, f"YAML takes `!` for a tag, and Kimo has none. {QUOTE_HINT}")
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        elif isinstance(event, yaml.ScalarEvent):
            _check_scalar(event, line, rows.get(line, ""))


def _check_scalar(event: Any, line: int, row: str) -> None:
    """Raise LineError if the scalar event, on the line whose text is `row`, is not what the user meant."""
    if "\0" in event.value:
        raise LineError(line, "Text cannot contain a NUL character.")
    if event.style:  # It is quoted, or a block.
        return
    if not event.value and (event.anchor or UNSPACED_COMMENT.match(row, event.end_mark.column)):
        raise LineError(line, f"YAML does not take what begins with & or # for a value. {QUOTE_HINT}")
    if event.value.startswith(CURLY_QUOTES):
        raise LineError(line, "A curly quote is not taken for a quote. Use \" or '.")
    if re.match(r"(-|[\w.-]+:)?\xa0", event.value):
        raise LineError(line, HINTS[r"\xa0"])


def _explain_syntax_error(error: yaml.MarkedYAMLError, text: str) -> LineError:
    """Return the YAML parser's error in `text` as a LineError, with the first of the HINTS that fits."""
    rows, problem = text.rstrip().split("\n"), error.problem or ""
    # The parser notices a missing colon or closing quote only on a later line.
    mark = error.context_mark if re.search("':'|end of stream", problem) else error.problem_mark
    line = min(mark.line + 1 if mark else 1, len(rows))
    hints = (hint for pattern, hint in HINTS.items() if re.search(pattern, f"{problem}\n{rows[line - 1]}"))
    return LineError(line, f"Invalid syntax: {problem}. {next(hints, '')}".strip())


@dataclass
class SizeCounter:
    """The running size of one file."""

    values: int = 0
    characters: int = 0

    def add(self, line: int, depth: int, *, values: int = 0, characters: int = 0) -> None:
        """Add to the totals. Raise LineError at `line` if a total, or `depth`, is over its limit."""
        self.values += values
        self.characters += characters
        if depth > MAX_DEPTH:
            raise LineError(line, f"This is nested more than {MAX_DEPTH} levels deep.")
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            limits = f"{MAX_VALUES:,} values or {MAX_BYTES // 2**20} MiB"
            raise LineError(line, f"With its aliases written out, the file has more than {limits}.")


class NodeConverter(SizeCounter):
    """Converts one file's YAML nodes to plain values, and counts an alias each time that it is used.

    PyYAML's own constructors keep no lines, have no limits, and let a repeated key override the first.
    """

    def list_definitions(self, root: yaml.Node, list_key: str) -> list[yaml.Node]:
        """Return the items of a list that is the root or is under `list_key`, or else the root alone."""
        if isinstance(root, yaml.MappingNode) and list_key in (fields := self._resolve_fields(root)):
            for name, (line, _) in fields.items():
                if name != list_key and not name.startswith(IGNORED_FIELDS):
                    raise LineError(line, f"{name}: No other field is allowed beside `{list_key}`.")
            _, root = fields[list_key]
        return _list_items(root) if root.value else []

    def to_dict(self, node: yaml.Node, path: tuple[str, ...], lines: dict[str, int]) -> dict[str, Any]:
        """Return the mapping node at `path` as a dict, and record the line of each field in `lines`."""
        lines.setdefault(".".join(path), _line_of(node))
        return {
            name: self._to_value(child, line, (*path, name), lines)
            for name, (line, child) in self._resolve_fields(node).items()
            if path or not name.startswith(IGNORED_FIELDS)
        }

    def _to_value(self, node: yaml.Node, line: int, path: tuple[str, ...], lines: dict[str, int]) -> Any:
        """Return the node at `path` as a dict, a list or a scalar, and record its `line` in `lines`."""
        lines[".".join(path)] = line
        self.add(line, len(path), values=1)
        if isinstance(node, yaml.ScalarNode):
            self.add(line, len(path), characters=len(node.value))
            return node.value if node.style else _interpret_unquoted(node.value, path)
        if isinstance(node, yaml.SequenceNode):
            items = enumerate(node.value)
            return [self._to_value(item, _line_of(item), (*path, str(index)), lines) for index, item in items]
        return self.to_dict(node, path, lines)

    def _resolve_fields(self, node: yaml.Node, merge_depth: int = 0) -> dict[str, tuple[int, yaml.Node]]:
        """Return the line and value node of each key of a mapping node, with `<<` merges applied.

        Raise LineError if the node is not a mapping, or a key is repeated or is not text.
        """
        if not isinstance(node, yaml.MappingNode):
            raise LineError(_line_of(node), "This must be fields, such as `name: site`. Note the space.")
        own: dict[str, tuple[int, yaml.Node]] = {}
        merged: dict[str, tuple[int, yaml.Node]] = {}
        for key, value in node.value:
            line, name = _line_of(key), key.value
            if not isinstance(name, str):
                raise LineError(line, f"A field's name must be text. If this is a value: {QUOTE_HINT}")
            if name in own:
                raise LineError(line, f"{name} is given twice, here and on line {own[name][0]}.")
            self.add(line, merge_depth, characters=len(name))
            if name != "<<" or key.style:
                own[name] = line, value
                continue
            for base in _list_items(value):
                merged = self._resolve_fields(base, merge_depth + 1) | merged
                self.add(line, merge_depth, values=len(merged) + 1)
        return merged | own


def _list_items(node: yaml.Node) -> list[yaml.Node]:
    """Return the items of a sequence node, or a list of any other node alone."""
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


def _line_of(node_or_event: Any) -> int:
    return node_or_event.start_mark.line + 1


def _interpret_unquoted(text: str, path: tuple[str, ...]) -> Any:
    """Return an unquoted scalar as it was typed, with two exceptions.

    In `metadata`, whose types are the user's own, a JSON number or boolean is parsed if that loses nothing.
    YAML's spellings of null give None, except for a variable, a file or a list item.
    """
    if path[0] == "metadata":
        with suppress(ValueError):
            if json.dumps(value := json.loads(text), allow_nan=False) == text:
                return value
    is_text = len(path) > 1 and (path[-2] in TEXT_MAPPINGS or path[-1].isdecimal())
    return None if text in NULLS and not is_text else text
