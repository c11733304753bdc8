import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import pytest

from kimo import config
from kimo.config import operating

ROOT = Path(__file__).parents[2]
SET_IN_PODS = {
    "KIMO_VOLUMES",
    "KIMO_MOUNTS",
    "KIMO_SUDO",
    "KIMO_KEEPS_AMBIENT",
    "KIMO_DEFAULT_USER",
    "KIMO_GUEST",
    "KIMO_MEMORY_EVENTS",
    "KIMO_POD",
    "KIMO_PROCESS",
}
PRODUCTION = {"KIMO_PUBLIC_URL": "https://kimo.example.com", "KIMO_DOMAIN": "example.net"}


@pytest.fixture
def production(settings, monkeypatch):
    for name, value in PRODUCTION.items():
        monkeypatch.setenv(name, value)
    for name, value in operating.https().items():
        setattr(settings, name, value)


def test_django_deploy_checks_pass_with_none_silenced():
    command = [sys.executable, "manage.py", "check", "--deploy", "--fail-level=DEBUG"]
    environ = os.environ | PRODUCTION | {"DJANGO_SETTINGS_MODULE": "kimo.settings"}
    checked = subprocess.run(command, cwd=ROOT, env=environ, capture_output=True, text=True)
    assert checked.stdout + checked.stderr == "System check identified no issues (0 silenced).\n"


def test_browsers_are_redirected_to_https_but_probes_metrics_and_meters_are_not(production, client, db):
    assert client.get("/admin/login/")["Location"] == "https://kimo.example.com/admin/login/"
    proxied = client.get("/admin/login/", headers={"X-Forwarded-Proto": "https"})
    assert (proxied.status_code, "includeSubDomains" in proxied["Strict-Transport-Security"]) == (200, True)
    plain = [client.get(path).status_code for path in ("/healthz", "/readyz", "/metrics")]
    assert [*plain, client.post("/api/v1/meter").status_code] == [200, 503, 401, 401]


@pytest.mark.parametrize("name", ["KIMO_DOMAIN", "KIMO_TCP_HOST"])
def test_hsts_excludes_subdomains_when_workloads_are_hosted_on_them(production, monkeypatch, name):
    monkeypatch.setenv(name, "apps.kimo.example.com")
    assert operating.https()["SECURE_HSTS_INCLUDE_SUBDOMAINS"] is False


@pytest.mark.parametrize("password", ["top@secret", "top/secret"])
def test_a_password_that_libpq_would_spill_into_its_errors_is_refused(monkeypatch, password):
    monkeypatch.setenv("KIMO_DATABASE_URL", f"postgresql://kimo:{password}@127.0.0.1/kimo")
    with pytest.raises(config.BadSetting, match="%40 for @ and %2F for /") as raised:
        config.database()
    assert "secret" not in str(raised.value)
    monkeypatch.setenv("KIMO_DATABASE_URL", f"postgresql://kimo:{quote(password, safe='')}@127.0.0.1/kimo")
    assert config.database()["password"] == password


def test_the_settings_page_has_every_variable_and_no_other():
    packages = ("kimo", "projects", "billing", "environments")
    source = "".join(path.read_text() for package in packages for path in (ROOT / package).rglob("*.py"))
    read = set(re.findall(r"""["'](KIMO_[A-Z0-9_]+)["']""", source)) - SET_IN_PODS
    assert read == set(re.findall(r"`(KIMO_[A-Z0-9_]+)`", (ROOT / "docs/reference/settings.md").read_text()))
