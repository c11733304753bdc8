"""Rules of the design that import-linter cannot check."""

import ast
from collections import defaultdict

import pytest

from tests.support.waiting import ROOT

SOURCES = {
    str(path.relative_to(ROOT)): ast.parse(path.read_text())
    for package in ("kimo", "projects", "billing", "environments")
    for path in sorted((ROOT / package).rglob("*.py"))
    if "migrations" not in path.parts
}
VIEW_MODULES = ("api.py", "admin.py", "views.py", "_page.py")
VIEWS = [
    name
    for name in SOURCES
    if not name.startswith("kimo/") and (name.endswith(VIEW_MODULES) or "/api/" in name)
]
WRITES = {
    "transition_to",
    "update_if_current",
    "update_if_changed",
    "update_and_mark_due",
    "save_new",
    "save",
    "bulk_create",
}
WRITES |= {"create", "update", "delete", "get_or_create", "update_or_create"}
# It has the name of a write, but is a call to a pod's guest and changes no row.
NOT_WRITES = {"files.delete"}


def test_no_two_classes_share_a_name():
    modules_by_name = defaultdict(list)
    for module, tree in SOURCES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and "/management/commands/" not in module:
                modules_by_name[node.name].append(module)
    assert {name: modules for name, modules in modules_by_name.items() if len(modules) > 1} == {}


@pytest.mark.parametrize("module", VIEWS)
def test_a_view_writes_only_through_a_lifecycle_module(module):
    nodes = list(ast.walk(SOURCES[module]))
    imported = (alias for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names)
    lifecycles = {alias.asname or alias.name for alias in imported if alias.name == "lifecycle"}
    calls = (
        node.func for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    )
    writes = [each for each in calls if each.attr in WRITES and ast.unparse(each.value) not in lifecycles]
    assert set(map(ast.unparse, writes)) <= NOT_WRITES
