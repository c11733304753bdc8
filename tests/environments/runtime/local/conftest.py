import pytest

from kimo.config import builds
from kimo.stack import programs
from tests.support.registry import Registry


@pytest.fixture(scope="session")
def loopback_registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry"), is_private=False) as running:
        yield running


@pytest.fixture
def registry(containers, loopback_registry, settings, monkeypatch, tmp_path):
    """Return a registry that Kimo may pull from, and put the downloaded skopeo on PATH."""
    (tmp_path / "skopeo").symlink_to(programs.container_tools()[2])
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("KIMO_SOURCE_REGISTRIES", loopback_registry.host)
    settings.SOURCE_REGISTRIES = builds.source_registries()
    return loopback_registry
