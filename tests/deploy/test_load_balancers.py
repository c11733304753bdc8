"""The values for load balancers agree with the gateway's own timeouts, port and probe."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from environments.gateway import limits
from kimo.core.durations import parse_duration
from tests.deploy.test_values import render_chart, settings_of
from tests.support.waiting import ROOT

# How long each keeps an idle connection to the gateway. Kimo's values change neither.
TRAEFIK_IDLE_S, GKE_IDLE_S = 90, 600


def gateway_pod(objects):
    return objects["Deployment", "kimo", "kimo-gateway"]["spec"]["template"]["spec"]


def keepalive_s(objects):
    """Return the idle timeout that a gateway has when it starts with the chart's setting."""
    script = "from environments.gateway import limits; print(limits.KEEPALIVE_TIMEOUT_S)"
    environ = os.environ | {"KIMO_KEEPALIVE_S": settings_of(objects)["KIMO_KEEPALIVE_S"]}
    environ |= {"DJANGO_SETTINGS_MODULE": "kimo.settings"}
    return float(subprocess.check_output([sys.executable, "-c", script], env=environ))


def test_traefik_waits_for_long_uploads_and_closes_idle_connections_first():
    values = yaml.safe_load((ROOT / "deploy/traefik/values.yaml").read_text())
    k3s = yaml.safe_load((ROOT / "deploy/traefik/k3s.yaml").read_text())
    assert yaml.safe_load(k3s["spec"]["valuesContent"]) == values
    for name in ("web", "websecure"):
        timeout = values["ports"][name]["transport"]["respondingTimeouts"]["readTimeout"]
        assert parse_duration(timeout) >= limits.RESPONSE_TIMEOUT_S
    assert keepalive_s(render_chart("traefik")) > TRAEFIK_IDLE_S


def test_an_aws_load_balancer_outwaits_a_wake_and_a_stopping_gateway():
    objects = render_chart("aws")
    annotations = objects["Ingress", "kimo", "kimo"]["metadata"]["annotations"]
    given = {name.removeprefix("alb.ingress.kubernetes.io/"): value for name, value in annotations.items()}
    idle_s = int(given["load-balancer-attributes"].removeprefix("idle_timeout.timeout_seconds="))
    drain_s = int(given["target-group-attributes"].removeprefix("deregistration_delay.timeout_seconds="))
    pod = gateway_pod(objects)
    assert limits.HOLD_TIMEOUT_S < limits.RESPONSE_TIMEOUT_S <= idle_s < keepalive_s(objects)
    assert drain_s >= pod["terminationGracePeriodSeconds"]
    assert given["healthcheck-path"] == pod["containers"][0]["readinessProbe"]["httpGet"]["path"]


def test_gkes_load_balancer_outwaits_a_wake_and_a_stopping_gateway():
    objects = render_chart("gke")
    annotations = objects["Service", "kimo", "kimo-gateway"]["metadata"]["annotations"]
    name = json.loads(annotations["cloud.google.com/backend-config"])["default"]
    backend, pod = objects["BackendConfig", "kimo", name]["spec"], gateway_pod(objects)
    assert backend["timeoutSec"] >= limits.RESPONSE_TIMEOUT_S
    assert backend["connectionDraining"]["drainingTimeoutSec"] >= pod["terminationGracePeriodSeconds"]
    assert keepalive_s(objects) > GKE_IDLE_S
    (container,) = pod["containers"]
    assert backend["healthCheck"]["port"] == container["ports"][0]["containerPort"]
    assert backend["healthCheck"]["requestPath"] == container["readinessProbe"]["httpGet"]["path"]


def test_a_route_leads_both_domains_to_the_gateway_with_no_timeout():
    values = {"ingress": {"enabled": False}, "httpRoute": {"parentRefs": [{"name": "public"}]}}
    objects = render_chart(**values)
    (port,) = objects["Service", "kimo", "kimo-gateway"]["spec"]["ports"]
    backend = {"name": "kimo-gateway", "port": port["port"]}
    assert objects["HTTPRoute", "kimo", "kimo"]["spec"] == {
        "parentRefs": [{"name": "public"}],
        "hostnames": ["kimo.example.com", "*.example.net"],
        "rules": [{"backendRefs": [backend], "timeouts": {"request": "0s"}}],
    }
    with pytest.raises(RuntimeError, match="Set trustedProxies"):
        render_chart(**values, trustedProxies=[])
