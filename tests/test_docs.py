"""The manual says what the code does, where a program can tell."""

import re
import tomllib
from itertools import product

import pytest

from environments.kinds.challenges.models import Instance
from environments.kinds.sandboxes.models import Session
from environments.kinds.workspaces.models import Environment
from tests.kimo.test_state_machine import TRANSITIONS
from tests.support.waiting import ROOT

DOCS = ROOT / "docs"
ARCHITECTURE = (DOCS / "development/architecture.md").read_text()
INDEX = DOCS / "README.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """Return the file and the anchor, which may be empty, of each link within the repository."""
    found = re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path if path else page).resolve(), anchor) for path, anchor in found]


def transitions_in(diagram):
    """Return a Mermaid state diagram's (from, to) pairs. A box stands for each state in it."""
    nested = re.findall(r"(?s)state (\w+) {(.*?)}", diagram)
    boxes = {name: {*sum(transitions_in(body), ())} for name, body in nested}
    boxes |= {name: title.split(" or ") for title, name in re.findall(r'state "(.*)" as (\w+)', diagram)}
    drawn = re.findall(r"(\w+) --> (\w+)", diagram)
    return {pair for ends in drawn for pair in product(*(boxes.get(end, [end]) for end in ends))}


@pytest.mark.parametrize("model", [Environment, Instance, Session])
def test_the_state_diagram_has_the_transitions_of_its_kind(model):
    page = DOCS / f"concepts/{model.__name__.lower()}s.md"
    (diagram,) = re.findall(r"(?s)stateDiagram-v2(.*?)```", page.read_text())
    assert transitions_in(diagram) == TRANSITIONS[model]


def test_the_layout_is_the_one_that_import_linter_checks():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    rows = re.findall(r"(?m)^\| `environments(\..*?) \|", ARCHITECTURE)
    assert [" | ".join(re.findall(r"\w+", row)) for row in rows] == contracts[1]["layers"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_anchor_resolves(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), (target, anchor)


def test_the_index_leads_to_every_page():
    assert {page.resolve() for page in DOCS.glob("*/**/*.md")} <= {target for target, _ in links(INDEX)}
    assert list(DOCS.glob("*.md")) == [INDEX]


def test_the_readme_leads_to_each_folder_and_to_the_changelog():
    sections = {(INDEX.resolve(), folder.name) for folder in DOCS.iterdir() if folder.is_dir()}
    assert {*sections, ((ROOT / "CHANGELOG.md").resolve(), "")} <= set(links(ROOT / "README.md"))
