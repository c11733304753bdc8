import pytest

from tests.support.workbench import needed


@pytest.fixture
def bench(workbench, settings, monkeypatch):
    """This process, set up to build, scan and sign."""
    needed(workbench).configure(settings, monkeypatch)
    return workbench
