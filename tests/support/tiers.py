"""Marks each test by the fixtures that it uses. The quick tier leaves out those with any of these marks."""

import pytest

MARKS_BY_FIXTURE = {
    "cluster": "cluster",
    "stack": "stack",
    "new_stack": "stack",
    "page": "browser",
    "build_services": "tools",
    "debian_layer": "tools",
    "closed_network": "tools",
}
SLOW_MARKS = {*MARKS_BY_FIXTURE.values(), "slow"}


def parameters_of(item):
    return list(item.callspec.params.values()) if hasattr(item, "callspec") else []


def mark(item):
    names = {MARKS_BY_FIXTURE[each] for each in item.fixturenames if each in MARKS_BY_FIXTURE}
    # A fixture that is parametrized by runtime asks for the cluster only when it runs.
    for name in names | ({"cluster"} if "kubernetes" in parameters_of(item) else set()):
        item.add_marker(getattr(pytest.mark, name))


def is_quick(item):
    marks = {each.name for each in item.iter_markers()}
    return "quick" in marks or not marks & SLOW_MARKS


def selects_only_quick_tests(config):
    names_tests = config.args_source == pytest.Config.ArgsSource.ARGS
    return not (config.option.all or config.option.keyword or config.option.markexpr or names_tests)
