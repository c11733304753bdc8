"""Request bodies from a file of YAML or JSON, which remember the line of each field.

Every value stays the text that was typed, since the API reads numbers and truth from text. So `no`, `1:30`,
`0755` and `3.10` are never anything else.
"""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from kimo.cli import loose
from kimo.cli.errors import Failure, Refusal
from kimo.cli.loose import Fault

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 16
MAX_VALUES = 50_000
LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
NULLS = ("", "~", "null", "Null", "NULL")
OF_TEXT = ("env", "secret_env", "files")
CURLY_QUOTES = ("\u201c", "\u201d", "\u201e", "\u2018")
QUOTE_IT = "Put the value in quotes."
SPACE_IT = "A field is written `name: value`, with a space after the colon."
# What the parser says, and what most often lies behind it.
HINTS = {
    "mapping values are not allowed": "Check its indentation, and put quotes around a value that holds `: `.",
    "expected key": "Check its indentation, and its quotes.",
    "expected ':'": SPACE_IT,
    "expected ','": "Look for a missing comma or bracket.",
    "cannot start any token": QUOTE_IT,
    "expected alphabetic": QUOTE_IT,
    "unknown escape": "Use single quotes around a backslash.",
    "end of stream": "A quote is not closed.",
    "document start": "Put several in a list, or in YAML, `---` between them.",
}


@dataclass
class Document:
    source: str
    folder: Path
    fields: dict[str, Any]
    lines: dict[str, int]
    """By dotted path, as the API names a field. One that was not read from a file has none."""
    boundary: Path | None = None
    """The folder outside which it may name no file, if it is not the user's own."""

    def locate(self, path: str, message: str) -> str:
        nearest = path
        while nearest and nearest not in self.lines:
            nearest = nearest.rpartition(".")[0]
        label = "" if path in ("", "body") else f"{path}: "
        line = f", line {self.lines[nearest]}" if self.lines else ""
        return f"{self.source}{line}: {label}{message}"

    def failure(self, path: str, message: str) -> Failure:
        return Failure(self.locate(path, message))

    def blame(self, refusal: Refusal) -> Failure:
        """The API's complaints, each at its line."""
        if not refusal.fields:
            return self.failure("", refusal.message) if refusal.status in (400, 413) else refusal
        return Failure("\n".join(self.locate(path, " ".join(each)) for path, each in refusal.fields.items()))


class Node(NamedTuple):
    line: int
    value: "str | list[Node] | dict[str, Node]"
    is_bare: bool = False


def read(source: str, *, under: str = "") -> list[Document]:
    """One for each document, or each item of a list, which may stand `under` a key. `-` is standard input."""
    name = "standard input" if source == "-" else source
    with sys.stdin.buffer if source == "-" else Path(source).open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise Failure(f"{name} is too large. It can be {MAX_BYTES // 2**20} MiB at most.")
    try:
        composer, found = Composer(loose.as_yaml(raw)), []
        for node in (item for document in composer.documents() for item in _items(document, under)):
            lines: dict[str, int] = {}
            found.append(Document(name, Path(source).parent, composer.plain(node, (), lines), lines))
    except Fault as fault:
        raise Failure(f"{name}, line {fault.line}: {fault.cause}") from None
    if not found:
        raise Failure(f"{name} defines nothing.")
    return found


def _items(node: Node, under: str) -> Iterator[Node]:
    if isinstance(node.value, dict) and under in node.value:
        if others := [key for key in node.value if key != under and not key.startswith("x-")]:
            raise Fault(node.value[others[0]].line, f"{others[0]}: Nothing can stand beside `{under}`.")
        node = node.value[under]
    for item in node.value if isinstance(node.value, list) else [node] if node.value else []:
        if not isinstance(item.value, dict):
            raise Fault(item.line, "This must be fields, such as `name: site`, with a space after the colon.")
        # As in Compose, x- holds what is there only for its anchor. $schema is for editors.
        kept = {key: value for key, value in item.value.items() if not key.startswith(("x-", "$schema"))}
        yield item._replace(value=kept)


class Composer:
    """From the parser's events, where the library's own composer has no limits, and takes a key twice."""

    def __init__(self, text: str) -> None:
        self.text, self.rows = text, text.split("\n")
        self.events = yaml.parse(text, LOADER)
        self.anchors: dict[str, Node] = {}
        self.values_left, self.characters_left = MAX_VALUES, MAX_BYTES

    def documents(self) -> list[Node]:
        try:
            starts = (event for event in self.events if isinstance(event, yaml.DocumentStartEvent))
            found = [self._node(next(self.events), 0) for _ in starts]
        except yaml.MarkedYAMLError as error:
            raise self._fault(error) from None
        except yaml.reader.ReaderError as error:
            line = self.text.count("\n", 0, self.text.find(chr(max(error.character, 0)))) + 1
            raise Fault(line, f"It holds the control character U+{error.character:04X}. Remove it.") from None
        self.values_left = MAX_VALUES  # `plain` counts them again.
        return found

    def plain(self, node: Node, path: tuple[str, ...], lines: dict[str, int]) -> Any:
        """With each alias written out, and so counted."""
        self._count(node.line, 1, len(node.value) if isinstance(node.value, str) else 0, len(path))
        lines[".".join(path)] = node.line
        if isinstance(node.value, dict):
            self._count(node.line, 0, sum(map(len, node.value)), 0)
            return {key: self.plain(inner, (*path, key), lines) for key, inner in node.value.items()}
        if isinstance(node.value, list):
            return [self.plain(inner, (*path, str(index)), lines) for index, inner in enumerate(node.value)]
        return _meaning(node.value, path) if node.is_bare else node.value

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        self._count(line, 1, 0, depth)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise Fault(line, f"There is no &{event.anchor} for this alias. If it is text: {QUOTE_IT}")
            return self.anchors[event.anchor]
        if event.tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|null|map|seq)", event.tag):
            raise Fault(line, f"YAML takes `!` for a tag, and Kimo has none. {QUOTE_IT}")
        if isinstance(event, yaml.ScalarEvent):
            node = self._scalar(event, line)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(line, list(self._children(depth)))
        else:
            node = Node(line, self._mapping(depth))
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _scalar(self, event: Any, line: int) -> Node:
        if "\0" in event.value:
            raise Fault(line, "Text cannot hold a NUL character.")
        is_bare = not (event.style or event.tag)
        if is_bare and not event.value:
            rest = "".join(self.rows[line - 1 : line])[event.end_mark.column :]
            if event.anchor or re.match(r"\s*#\S", rest):
                raise Fault(line, f"YAML does not take what begins with & or # for a value. {QUOTE_IT}")
        if is_bare and event.value.startswith(CURLY_QUOTES):
            raise Fault(line, "A curly quote is not taken for a quote. Use \" or '.")
        return Node(line, event.value, is_bare)

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        children = self._children(depth)
        for key, value in zip(children, children, strict=True):
            if not isinstance(key.value, str):
                raise Fault(key.line, f"A field's name must be text. If this is a value: {QUOTE_IT}")
            if key.value in own:
                raise Fault(key.line, f"{key.value} is given twice, here and on line {own[key.value].line}.")
            if key.value != "<<" or not key.is_bare:
                own[key.value] = value._replace(line=key.line)
                continue
            for base in value.value if isinstance(value.value, list) else [value]:
                if not isinstance(base.value, dict):
                    raise Fault(key.line, "`<<` merges fields, and this has none.")
                merged = base.value | merged
                self._count(key.line, len(merged), 0, 0)
        return merged | own

    def _count(self, line: int, values: int, characters: int, depth: int) -> None:
        self.values_left -= values
        self.characters_left -= characters
        if depth > MAX_DEPTH:
            raise Fault(line, f"This is nested more than {MAX_DEPTH} levels deep.")
        if min(self.values_left, self.characters_left) < 0:
            limits = f"{MAX_VALUES:,} values or {MAX_BYTES // 2**20} MiB"
            raise Fault(line, f"With its aliases written out, the file has more than {limits}.")

    def _fault(self, error: yaml.MarkedYAMLError) -> Fault:
        problem, mark, origin = error.problem or "", error.problem_mark, error.context_mark
        hint = next((hint for words, hint in HINTS.items() if words in problem), "")
        line = min(mark.line + 1 if mark else 1, self.text.rstrip().count("\n") + 1)
        if origin and ("':'" in problem or "end of stream" in problem):  # It is noticed only later.
            line = origin.line + 1
        above = "\n".join(self.rows[: line - 1]).rstrip().split("\n")
        if "mapping values" in problem and re.fullmatch(r"[ -]*[\w.-]+:[^\s:]((?!: ).)*", above[-1]):
            return Fault(len(above), SPACE_IT)  # That line was read as text, which ran on into this one.
        within = f", in what begins on line {origin.line + 1}" if origin and origin.line + 1 != line else ""
        return Fault(line, f"The parser stopped: {problem}{within}. {hint}".strip())


def _meaning(bare: str, path: tuple[str, ...]) -> Any:
    if path[0] == "metadata":  # The one field whose types are the user's own.
        with suppress(ValueError):
            if json.dumps(value := json.loads(bare), allow_nan=False) == bare:
                return value
    is_text = len(path) > 1 and (path[-2] in OF_TEXT or path[-1].isdecimal())
    return None if bare in NULLS and not is_text else bare
