"""The manual says what the code does, where a program can tell."""

import re
import tomllib
from itertools import product

import pytest

from environments.kinds.challenges.models import Instance
from environments.kinds.sandboxes.models import Session
from environments.kinds.workspaces.models import Environment
from tests.kimo.test_machine import ARROWS
from tests.support.waiting import ROOT

ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def arrows_in(diagram):
    """A box stands for each state in it."""
    boxes = {
        name: {*sum(arrows_in(body), ())} for name, body in re.findall(r"(?s)state (\w+) {(.*?)}", diagram)
    }
    boxes |= {name: title.split(" or ") for title, name in re.findall(r'state "(.*)" as (\w+)', diagram)}
    drawn = re.findall(r"(\w+) --> (\w+)", diagram)
    return {pair for ends in drawn for pair in product(*(boxes.get(end, [end]) for end in ends))}


def test_the_diagrams_have_the_arrows_of_the_three_kinds():
    diagrams = re.findall(r"(?s)stateDiagram-v2(.*?)```", ARCHITECTURE)
    assert list(map(arrows_in, diagrams)) == [ARROWS[Environment], ARROWS[Instance], ARROWS[Session]]


def test_the_layout_is_the_one_that_import_linter_checks():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    rows = re.findall(r"(?m)^\| `environments(\..*?) \|", ARCHITECTURE)
    assert [" | ".join(re.findall(r"\w+", row)) for row in rows] == contracts[1]["layers"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_somewhere_and_the_readme_leads_to_it(page):
    for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)
    assert page == PAGES[0] or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()
