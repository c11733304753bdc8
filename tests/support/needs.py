import os

import pytest

only_local = pytest.mark.parametrize("stack", ["local"], indirect=True)
only_kubernetes = pytest.mark.parametrize("stack", ["kubernetes"], indirect=True)
on_local = pytest.mark.parametrize("runtime", ["local"], indirect=True)
on_kubernetes = pytest.mark.parametrize("runtime", ["kubernetes"], indirect=True)


def need(condition, reason):
    """Skip for a user who lacks something optional. CI must have it."""
    if not condition:
        (pytest.fail if os.environ.get("KIMO_TEST_NO_SKIPS") else pytest.skip)(reason)


# These name fixtures of conftest.py, each of which skips on a machine whose pods lack that.
needs_containers = pytest.mark.usefixtures("containers")
needs_many_users = pytest.mark.usefixtures("many_users")
needs_egress = pytest.mark.usefixtures("egress")
