import pytest

from tests.support.build_services import require_build_services


@pytest.fixture
def configured_tools(build_services, settings, monkeypatch):
    """Configure this process to build, scan and sign images."""
    require_build_services(build_services).configure(settings, monkeypatch)
    return build_services
