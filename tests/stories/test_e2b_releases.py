"""Runs one program on the first 2.x Python SDK, on the one that OpenAI Agents pins, and in JavaScript."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.e2b import install_from_npm, install_from_pypi, sdk_variables
from tests.support.needs import need, only_local
from tests.support.waiting import eventually, free_port

PROGRAMS = Path(__file__).with_name("e2b_programs")
NGINX = """
daemon off; master_process off; pid {0}/pid; error_log stderr; events {{}}
http {{
  access_log off; client_body_temp_path {0}; proxy_temp_path {0};
  fastcgi_temp_path {0}; uwsgi_temp_path {0}; scgi_temp_path {0};
  server {{
    listen 127.0.0.1:{1} ssl; ssl_certificate {0}/cert.pem; ssl_certificate_key {0}/key.pem;
    location / {{
      proxy_pass http://127.0.0.1:{2}; proxy_http_version 1.1; proxy_buffering off;
      proxy_set_header Host $http_host;
    }}
  }}
}}
"""
pytestmark = only_local


@pytest.fixture
def variables(stack, agent_api):
    """Return a user's variables. The template has no egress, which early SDKs ask for by default."""
    key = agent_api.key.replace("kimo_", "e2b_")
    return sdk_variables(stack, key) | {"TEMPLATE": agent_api.create("templates", name="plain")["name"]}


def run(command, variables):
    result = subprocess.run(
        command, env={"PATH": os.environ["PATH"], **variables}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.lower().splitlines()


def expected(name):
    return ["hello kept", "note false", "kept", "paused", f"kept {name}", "3", "true false"]


@contextmanager
def tls_proxy(stack, folder):
    """Yield the variables that send a program through nginx, with TLS."""
    need(shutil.which("nginx"), "This test needs nginx")
    certificate, port = folder / "cert.pem", free_port()
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    files = ["-keyout", folder / "key.pem", "-out", certificate]
    subprocess.run(["openssl", *options.split(), *files], check=True, capture_output=True)
    (folder / "nginx.conf").write_text(NGINX.format(folder, port, stack.port))
    with subprocess.Popen(["nginx", "-e", "stderr", "-c", folder / "nginx.conf"]) as nginx:
        try:
            eventually((folder / "pid").exists)
            yield {"TLS_PORT": str(port), "SSL_CERT_FILE": str(certificate)}
        finally:
            nginx.terminate()


def test_the_first_python_sdk_reaches_kimo_by_host_names(stack, variables, tmp_path):
    variables["PYTHONPATH"] = str(install_from_pypi("e2b==2.0.0"))
    with tls_proxy(stack, tmp_path) as tls:
        assert run([sys.executable, "-S", PROGRAMS / "early_sdk.py"], variables | tls) == expected("early")


def test_a_python_sdk_that_insists_on_its_own_form_of_key(variables):
    variables["PYTHONPATH"] = str(install_from_pypi("e2b==2.31.0"))
    assert run([sys.executable, "-S", PROGRAMS / "early_sdk.py"], variables) == expected("early")


def test_the_javascript_sdk(variables):
    variables["NODE_PATH"] = str(install_from_npm("e2b@2.68.0") / "node_modules")
    assert run(["node", PROGRAMS / "sdk.cjs"], variables) == expected("js")
