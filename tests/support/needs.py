import os

import pytest

# `only_*` limits the `stack` fixture to one runtime, and `on_*` limits the `runtime` fixture.
only_local = pytest.mark.parametrize("stack", ["local"], indirect=True)
only_kubernetes = pytest.mark.parametrize("stack", ["kubernetes"], indirect=True)
on_local = pytest.mark.parametrize("runtime", ["local"], indirect=True)
on_kubernetes = pytest.mark.parametrize("runtime", ["kubernetes"], indirect=True)


def need(condition, reason):
    """Skip the test unless `condition` holds. With KIMO_TEST_NO_SKIPS, as in CI, fail it instead."""
    if not condition:
        (pytest.fail if os.environ.get("KIMO_TEST_NO_SKIPS") else pytest.skip)(reason)


# Each of these fixtures of conftest.py skips the test on a machine whose pods lack the feature.
needs_containers = pytest.mark.usefixtures("containers")
needs_many_users = pytest.mark.usefixtures("many_users")
needs_egress = pytest.mark.usefixtures("egress")
