"""Rules of the design that import-linter cannot check."""

import ast
from collections import defaultdict
from functools import cache

import pytest

from tests.support.waiting import ROOT

SOURCES = {
    str(path.relative_to(ROOT)): ast.parse(path.read_text())
    for package in ("kimo", "projects", "billing", "environments")
    for path in sorted((ROOT / package).rglob("*.py"))
    if "migrations" not in path.parts
}
VIEW_MODULES = ("api.py", "admin.py", "views.py", "page.py")
VIEWS = [
    name
    for name in SOURCES
    if not name.startswith("kimo/") and (name.endswith(VIEW_MODULES) or "/api/" in name or "/admin/" in name)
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
# The first changes a set. With the second, any reader of a snapshot records a block that it finds damaged.
NOT_OPERATIONS = {"secrets.update", "Block.objects.filter(KEPT, pk=block.pk).update"}
# A login has no states, and `logins.issue` is all of its lifecycle.
NOT_OPERATIONS |= {"WorkloadLogin.objects.create", "LoginLink.objects.create"}


def test_no_two_classes_share_a_name():
    modules_by_name = defaultdict(list)
    for module, tree in SOURCES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and "/management/commands/" not in module:
                modules_by_name[node.name].append(module)
    assert {name: modules for name, modules in modules_by_name.items() if len(modules) > 1} == {}


def find_writes(module, root, seen):
    """Yield the writes in `root`, and in the functions that it names, except in those of a lifecycle."""
    names = resolve_names(module)
    for node in ast.walk(root):
        if isinstance(node, ast.Name | ast.Attribute) and (found := names.get(ast.unparse(node))):
            if found not in seen and not found[0].endswith("lifecycle.py"):
                seen.add(found)
                yield from find_writes(*found, seen)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in WRITES:
            yield from {ast.unparse(node.func)} - names.keys()


@cache
def resolve_names(module):
    """Return the module and the definition of each function of an app, by the name that `module` uses."""
    names = functions_of(module)
    for node in ast.walk(SOURCES[module]):
        if isinstance(node, ast.ImportFrom) and not node.module.startswith("kimo"):
            path = node.module.replace(".", "/")
            for alias in node.names:
                name, parent, child = alias.asname or alias.name, f"{path}.py", f"{path}/{alias.name}.py"
                names |= {f"{name}.{key}": value for key, value in functions_of(child).items()}
                if function := functions_of(parent).get(alias.name):
                    names[name] = function
    return names


def functions_of(module):
    statements = SOURCES[module].body if module in SOURCES else []
    functions = (each for each in statements if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef))
    return {each.name: (module, each) for each in functions}


@pytest.mark.parametrize("module", VIEWS)
def test_a_view_writes_only_through_a_lifecycle_module(module):
    assert set(find_writes(module, SOURCES[module], set())) <= NOT_OPERATIONS
