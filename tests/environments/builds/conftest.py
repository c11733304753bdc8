import pytest

from tests.support.workbench import needed


@pytest.fixture
def configured_tools(workbench, settings, monkeypatch):
    """Configure this process to build, scan and sign images."""
    needed(workbench).configure(settings, monkeypatch)
    return workbench
