"""Files that the operator renews while Kimo runs: the registry's login, and the signing keys."""

import json

import pytest

from environments.builds import skopeo, tools
from environments.builds.outcomes import StepFailed
from environments.catalog import registries
from environments.catalog.models import Template
from environments.runtime.logins import docker_config
from environments.runtime.spec import RegistryLogin
from kimo.config import BadSetting, builds, registry_auth
from tests.support.needs import on_local


def renew(path, text):
    """Change a file as the kubelet does in a mounted Secret: link to a new file, and delete the old one."""
    old = path.resolve() if path.exists() else None
    (new := path.with_name(f"{old.name if old else ''}-next")).write_text(text)
    path.unlink(missing_ok=True)
    path.symlink_to(new)
    if old:
        old.unlink()


@on_local
def test_a_renewed_login_is_used_without_a_restart(
    api, runtime, configured_tools, settings, monkeypatch, tmp_path
):
    host, file = configured_tools.hosts[0], tmp_path / "config.json"
    renew(file, docker_config({host: RegistryLogin("builder", "expired")}))
    monkeypatch.setenv("KIMO_REGISTRY", f"{host}/kimo")
    monkeypatch.setenv("KIMO_REGISTRY_AUTH_FILE", str(file))
    settings.REGISTRY = builds.registry()
    template = Template.objects.get(pk=api.version(containerfile="FROM scratch").id)
    with tools.open_runner(template) as runner:
        skopeo.read(
            runner, "copy", f"docker://{configured_tools.base}", "oci:image", given=configured_tools.base
        )
        with pytest.raises(StepFailed, match=r"authentication required|unauthorized"):
            skopeo.push(runner, "image")

        renew(file, docker_config({host: RegistryLogin(**configured_tools.login)}))
        assert skopeo.push(runner, "image").startswith(f"{host}/kimo/")
    assert registries.pull_login(template).password == configured_tools.login["password"]
    renew(file, "{")
    assert registries.pull_login(template) is None


def test_renewed_keys_are_still_found(monkeypatch, tmp_path):
    renew(file := tmp_path / "key", "old")
    monkeypatch.setenv("KIMO_SIGNING_KEY", str(file))
    monkeypatch.setenv("KIMO_TRUSTED_KEYS", str(file))
    signing_key, trusted_keys = builds.signing_key(), builds.trusted_keys()
    renew(file, "new")
    assert (signing_key, trusted_keys.read_text()) == (str(file), "new")


@pytest.mark.parametrize(
    ("prefix", "user"),
    [("a.example/kimo/x", "path"), ("a.example/kimono", "host"), ("docker.io/kimo", "hub")],
)
def test_the_most_specific_login_is_chosen(tmp_path, prefix, user):
    users = {"https://a.example": "host", "a.example/kimo": "path", "https://index.docker.io/v1/": "hub"}
    auths = {key: {"username": name, "password": "a:b"} for key, name in users.items()}
    (file := tmp_path / "config.json").write_text(json.dumps({"auths": auths}))
    assert registry_auth.read_login(file, prefix) == (user, "a:b")


@pytest.mark.parametrize(
    ("registry", "content", "message"),
    [
        ("", "{}", "needs KIMO_REGISTRY"),
        ("me:hush@a.example/kimo", "{}", "with no user or password"),
        ("a.example/kimo", None, "cannot be read"),
        ("a.example/kimo", '{"auths": {"a.example": {"auth": "hush!?x"}}}', "format of Docker's"),
        ("a.example/kimo", '{"auths": {"a.example": {}}, "credsStore": "x"}', "no user and password for"),
    ],
)
def test_a_useless_auth_file_is_refused_at_the_start(monkeypatch, tmp_path, registry, content, message):
    if content:
        (tmp_path / "config.json").write_text(content)
    monkeypatch.setenv("KIMO_REGISTRY", registry)
    monkeypatch.setenv("KIMO_REGISTRY_AUTH_FILE", str(tmp_path / "config.json"))
    with pytest.raises(BadSetting, match=message) as refusal:
        builds.registry()
    assert "hush" not in str(refusal.value)
