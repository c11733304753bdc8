"""Measures requests per second through one process of each proxy, to the same app."""

import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx

from benchmarks.figures import compare, program
from benchmarks.peers import configurable_http_proxy
from tests.support.stack import Stack
from tests.support.waiting import eventually, free_port

ROUNDS, SECONDS, CONNECTIONS = 5, 2, 64
NGINX = "daemon off; master_process off; pid nginx.pid; events {{}} http {{ access_log off; {} {} }}"
TEMP_PATHS = " ".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
APP = "keepalive_requests 1000000; server { listen 127.0.0.1:PORT; location / { return 200 hello; } }"
PROXY = """keepalive_requests 1000000;
upstream app {{ server {}; keepalive 64; keepalive_requests 1000000; }}
server {{ listen 127.0.0.1:{};
  location / {{ proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection ""; }} }}"""


def run(folder: Path) -> None:
    nginx, wrk, chp = program("nginx"), program("wrk"), configurable_http_proxy()
    with Stack(folder) as stack, ExitStack() as peers:
        command = f'sed -i "s/PORT/$PORT/" conf && exec {nginx} -p . -c conf -e stderr'
        app = {"command": command, "files": {"conf": NGINX.format(TEMP_PATHS, APP)}}
        environment = stack.environment(app, public=False).becomes("active")
        upstream, host = environment.do("ensure")["upstream"], httpx.URL(environment.url).host
        ports = {
            "nginx": free_port(),
            "configurable-http-proxy": free_port(consecutive=2),
            "Kimo": stack.port,
        }
        (folder / "conf").write_text(NGINX.format(TEMP_PATHS, PROXY.format(upstream[7:], ports["nginx"])))
        chp_port = ports["configurable-http-proxy"]
        chp_options = [f"--port={chp_port}", f"--api-port={chp_port + 1}", f"--default-target={upstream}"]
        for arguments in (
            [nginx, "-p", folder, "-c", "conf", "-e", "stderr"],
            [chp, "--ip=127.0.0.1", "--api-ip=127.0.0.1", "--log-level=error", *chp_options],
        ):
            peers.callback(peers.enter_context(subprocess.Popen(arguments)).terminate)
        # The environment is private, so Kimo also checks a key on each request.
        headers = {"Host": host, "Kimo-Token": stack.api.key}
        rates: dict[str, list[float]] = {name: [] for name in ports}
        for _ in range(ROUNDS):
            for name, port in ports.items():
                rates[name].append(_requests_per_second(wrk, f"http://127.0.0.1:{port}/", headers))
    for name, target in {"configurable-http-proxy": "≥ 2", "nginx": "≥ 0.33"}.items():
        compare("Requests", rates["Kimo"], name, rates[name], target, "a second")


def _requests_per_second(wrk: str, url: str, headers: dict[str, str]) -> float:
    eventually(lambda: httpx.get(url, headers=headers, trust_env=False).text == "hello")
    options = [f"-H{name}: {value}" for name, value in headers.items()]
    report = subprocess.check_output(
        [wrk, "-t1", f"-c{CONNECTIONS}", f"-d{SECONDS}s", *options, url], text=True
    )
    if "Non-2xx" in report or "Socket errors" in report:
        raise SystemExit(f"Some requests failed:\n{report}")
    return float(re.findall(r"Requests/sec:\s*(\S+)", report)[0])
