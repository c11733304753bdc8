"""The package indexes that the host's pip, npm and apt use, so that pods with egress can use them too."""

import ast
import json
import re
import shutil
import ssl
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from environments.runtime.spec import MACHINE_HOST, is_loopback

TIMEOUT_S = 20
PUBLIC_PIP = "https://pypi.org/simple https://files.pythonhosted.org"
PUBLIC_NPM = "https://registry.npmjs.org/"
CA_BUNDLE_PATHS = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


class PackageIndexes(NamedTuple):
    variables: dict[str, str] = {}
    """Variables that point a pod's pip and npm at the indexes, without the operator's logins."""
    endpoints: frozenset[tuple[str, int]] = frozenset()
    """The host and the port of each index."""
    certificates: str = ""
    """The CA certificates that the host, its pip and its npm trust, as PEM."""
    mirrors: frozenset[tuple[str, int, str]] = frozenset()
    """The host and the port of each of pip's and npm's indexes, and the public index that it stands for."""


def discover() -> PackageIndexes:
    """Return the indexes that the host's pip, npm and apt use. A missing tool counts as unconfigured."""
    pip, npm = _pip_settings(), _npm_settings()
    index, extra = _urls_in(pip.get("index-url")), _urls_in(pip.get("extra-index-url"))
    registry = _urls_in(npm.get("registry"))
    scoped = _urls_in(" ".join(str(url) for key, url in npm.items() if key.endswith(":registry")))
    apt = _urls_in(_run_for_output("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"))
    # pip trusts plain HTTP on loopback, where a pod has to use another name.
    local = [MACHINE_HOST for url in index + extra if is_loopback(url.hostname or "")]
    variables = {
        "PIP_INDEX_URL": " ".join(map(_url_for_pod, index)),
        "UV_DEFAULT_INDEX": " ".join(map(_url_for_pod, index)),
        "PIP_EXTRA_INDEX_URL": " ".join(map(_url_for_pod, extra)),
        "PIP_TRUSTED_HOST": " ".join([*pip.get("trusted-host", "").split(), *local[:1]]),
        "NPM_CONFIG_REGISTRY": " ".join(_url_for_pod(url) for url in registry if url.geturl() != PUBLIC_NPM),
    }
    used = [*(index or _urls_in(PUBLIC_PIP)), *extra, *(registry or _urls_in(PUBLIC_NPM)), *scoped, *apt]
    mirrors = {"pypi.org": [*index, *extra], "registry.npmjs.org": [*registry, *scoped]}
    return PackageIndexes(
        {name: value for name, value in variables.items() if value},
        frozenset(map(_host_and_port, used)),
        _read_certificates(pip.get("cert"), npm.get("cafile")),
        frozenset((*_host_and_port(url), name) for name, urls in mirrors.items() for url in urls),
    )


def _host_and_port(url: SplitResult) -> tuple[str, int]:
    return url.hostname or "", url.port or (443 if url.scheme == "https" else 80)


def _pip_settings() -> dict[str, str]:
    """Return the settings that the host's `pip install` would use, from its files and the environment."""
    pip = [found] if (found := shutil.which("pip3") or shutil.which("pip")) else [sys.executable, "-m", "pip"]
    listing = _run_for_output(*pip, "config", "list")
    return {
        name: ast.literal_eval(value)
        for section in ("global", "install", ":env:")  # Each overrides the one before.
        for name, value in re.findall(rf"^{section}\.([\w-]+)=(.*)$", listing, re.MULTILINE)
    }


def _npm_settings() -> dict[str, str]:
    with suppress(ValueError):
        return json.loads(_run_for_output("npm", "config", "list", "--json"))
    return {}


def _run_for_output(*command: str) -> str:
    """Return the command's standard output, or "" if it is not installed or times out."""
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(command, capture_output=True, text=True, cwd="/", timeout=TIMEOUT_S).stdout
    return ""


def _urls_in(text: str | None) -> list[SplitResult]:
    """Return the valid HTTP and HTTPS URLs among the words of the text."""
    urls = []
    for word in (text or "").split():
        with suppress(ValueError):
            if (url := urlsplit(word)).scheme in ("http", "https") and url.hostname and url.port != 0:
                urls.append(url)
    return urls


def _url_for_pod(url: SplitResult) -> str:
    """Return the URL with no login or query, and with the pods' name for the host in place of loopback."""
    address = url.netloc.rpartition("@")[2]
    if is_loopback(url.hostname or ""):
        address = MACHINE_HOST + (f":{url.port}" if url.port else "")
    return url._replace(netloc=address, query="").geturl()


def _read_certificates(*extra_paths: str | None) -> str:
    """Return only the certificates in these files and in the host's bundle, never a key beside them."""
    found: list[str] = []
    for path in filter(None, [ssl.get_default_verify_paths().cafile, *CA_BUNDLE_PATHS, *extra_paths]):
        with suppress(OSError):
            text = Path(path).read_text(errors="replace")
            found += re.findall(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----", text)
    return "".join(f"{certificate}\n" for certificate in dict.fromkeys(found))
