import sys
from contextlib import ExitStack

import pytest

from tests.support.build_services import require_build_services
from tests.support.receiver import Receiver
from tests.upgrade import released, stored


@pytest.fixture(scope="session")
def release():
    return released.checkout()


@pytest.fixture(scope="module", params=["local", "kubernetes"])
def upgraded(request, release, new_stack, build_services, tmp_path_factory):
    """Yield the current Kimo on a home that the last release filled. `made` is what that release stored."""
    folder = tmp_path_factory.mktemp("upgrade")
    stack = new_stack(
        folder,
        [release / ".venv/bin/kimo", "up"],
        {"cwd": folder},
        **require_build_services(build_services).environ,
    )
    with ExitStack() as running:
        if request.param == "kubernetes":
            stack.namespace = request.getfixturevalue("cluster").namespace()
            stack.environ |= stack.namespace.settings() | {"KIMO_KUBELET_CA": "none"}
            running.callback(stack.namespace.delete)
        stack.receiver = running.enter_context(Receiver())
        running.enter_context(stack)
        assert str(release) in " ".join(stack.process("web").cmdline())
        stack.made = stored.make(stack, build_services, stack.receiver)
        stack.made.ran_until = stored.stop_with_usage_unreported(stack)

        stack.command = [sys.executable, "-m", "kimo", "up"]
        assert "API key" not in stack.start()
        yield stack
        assert not stack.crashes()
