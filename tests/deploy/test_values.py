"""The chart as Helm renders it, with no cluster."""

import subprocess
import sys
import tomllib

import pytest
import yaml
from kubernetes.utils import parse_quantity

from environments.runtime.kubernetes import diagnostics
from kimo import config
from kimo.core.db.ids import random_label
from tests.cluster.cluster import helm
from tests.support.waiting import ROOT

REQUIRED_VALUES = {
    "image": "registry.example/kimo:1",
    "publicUrl": "https://kimo.example.com",
    "domain": "example.net",
    "trustedProxies": ["10.0.0.0/8"],
}


def render_chart(*profiles, **values):
    """Render the chart, and return its objects by kind, namespace and name."""
    files = [f"--values={ROOT}/deploy/chart/values-{profile}.yaml" for profile in profiles]
    rendered = helm("template", REQUIRED_VALUES | values, "-nkimo", *files)
    objects = filter(None, yaml.load_all(rendered, yaml.CSafeLoader))
    return {
        (each["kind"], each["metadata"].get("namespace"), each["metadata"]["name"]): each for each in objects
    }


def settings_of(objects):
    (gateway,) = objects["Deployment", "kimo", "kimo-gateway"]["spec"]["template"]["spec"]["containers"]
    return {variable["name"]: variable.get("value") for variable in gateway["env"]}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": ""}, "Set image"),
        ({"publicUrl": "kimo.example.com"}, "/publicUrl"),
        ({"domain": "apps.example.com"}, "registered domain of their own"),
        ({"domain": "*.Example.com."}, "registered domain of their own"),
        (
            {"publicUrl": "https://kimo.one.co.uk", "domain": "apps.one.co.uk"},
            "registered domain of their own",
        ),
        ({"trustedProxies": []}, "Set trustedProxies"),
        ({"trustedProxies": ["ingress"]}, "/trustedProxies/0"),
        ({"workloads": {"namespace": "kimo"}}, "a namespace of their own"),
        ({"builds": {"enabled": True, "namespace": "kimo-meter"}}, "a namespace of their own"),
        ({"settings": {"KIMO_DATABASE_URL": "postgresql://"}}, "belongs in the Secret"),
        ({"settings": {"KIMO_NAMESPACE": "kimo"}}, "sets KIMO_NAMESPACE itself"),
        ({"processes": {"workers": {"replicas": 3}}}, "'workers' not allowed"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, message):
    with pytest.raises(RuntimeError, match=message):
        render_chart(**values)


@pytest.mark.parametrize(
    ("host", "domain", "suffixes"),
    [("kimo.one.co.uk", "two.co.uk", []), ("one.hosts.example", "two.hosts.example", ["hosts.example"])],
)
def test_the_ingress_leads_both_domains_to_the_gateway(host, domain, suffixes):
    objects = render_chart(publicUrl=f"https://{host}:8443/", domain=f"*.{domain}", publicSuffixes=suffixes)
    rules = objects["Ingress", "kimo", "kimo"]["spec"]["rules"]
    services = {rule["host"]: rule["http"]["paths"][0]["backend"]["service"]["name"] for rule in rules}
    assert services == {host: "kimo-gateway", f"*.{domain}": "kimo-gateway"}


def test_the_chart_grants_exactly_the_permissions_that_the_doctor_checks():
    granted = {
        (namespace, name): {
            f"{resource}.{rule['apiGroups'][0]}".rstrip("."): " ".join(rule["verbs"])
            for rule in role["rules"]
            for resource in rule["resources"]
        }
        for (kind, namespace, name), role in render_chart(builds={"enabled": True}).items()
        if kind.endswith("Role")
    }
    assert granted == {
        ("kimo-workloads", "kimo"): diagnostics.WORKLOAD_PERMISSIONS,
        ("kimo-builds", "kimo"): diagnostics.BUILD_PERMISSIONS,
        (None, "kimo-kimo"): diagnostics.NODE_PERMISSIONS,
        (None, "kimo-kimo-meter"): diagnostics.METER_PERMISSIONS | diagnostics.STATS_PERMISSIONS,
    }


def test_services_and_probes_name_the_ports_that_the_processes_are_told_to_open():
    """The tests that run the processes override their addresses, and so would miss a mismatch."""
    objects, environs = render_chart(), {}
    for (kind, _, name), each in objects.items():
        if kind in ("Deployment", "DaemonSet"):
            (container,) = each["spec"]["template"]["spec"]["containers"]
            env = environs[name] = {variable["name"]: variable.get("value") for variable in container["env"]}
            port = env["KIMO_PORT" if name == "kimo-gateway" else "KIMO_PROBE_PORT"]
            opened = env["KIMO_WEB_ADDRESS"] if name == "kimo-web" else f"{env['KIMO_BIND']}:{port}"
            assert opened == f"0.0.0.0:{container['ports'][0]['containerPort']}"
    web, gateway = (objects["Service", "kimo", f"kimo-{name}"]["spec"] for name in ("web", "gateway"))
    assert environs["kimo-gateway"]["KIMO_WEB_ADDRESS"] == f"kimo-web:{web['ports'][0]['port']}"
    assert environs["kimo-meter"]["KIMO_METER_URL"] == "http://kimo-gateway.kimo.svc"
    assert gateway["ports"][0]["port"] == 80
    policy = objects["NetworkPolicy", "kimo", "kimo-web"]["spec"]
    assert policy["podSelector"]["matchLabels"] == web["selector"]
    only_gateway = [{"podSelector": {"matchLabels": gateway["selector"]}}]
    port = int(environs["kimo-web"]["KIMO_WEB_ADDRESS"].partition(":")[2])
    assert policy["ingress"] == [{"from": only_gateway, "ports": [{"port": port}]}]


def pod_templates(objects):
    """Yield the namespace, the object and the pod template of each object that makes pods."""
    for (kind, namespace, _), each in objects.items():
        if kind in ("Deployment", "DaemonSet", "StatefulSet", "Job"):
            yield namespace, each, each["spec"]["template"]


def selects(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        (labels.get(each["key"]) in each["values"]) == (each["operator"] == "In")
        for each in selector.get("matchExpressions", ())
    )


@pytest.mark.parametrize("profiles", [(), ("small",)])
def test_a_policy_selects_each_pod_by_the_time_it_starts(profiles):
    """In its strict mode, Amazon's VPC CNI cuts off a pod that no policy selects."""

    def hook_weight(each):
        return float(each["metadata"].get("annotations", {}).get("helm.sh/hook-weight", "inf"))

    objects = render_chart(*profiles, restored=True)
    components = set()
    for namespace, owner, pod in pod_templates(objects):
        policies = [
            policy
            for (kind, where, _), policy in objects.items()
            if (kind, where) == ("NetworkPolicy", namespace)
            and selects(policy["spec"]["podSelector"], pod["metadata"]["labels"])
            and (owner["kind"] != "Job" or hook_weight(policy) < hook_weight(owner))
        ]
        assert policies, owner["metadata"]["name"]
        components.add(owner["metadata"]["name"].removeprefix("kimo-"))
    assert components >= {"setup", "restored", "gateway", "meter"}


def test_the_small_profile_leaves_room_for_its_largest_tier_on_two_cores():
    objects = render_chart("small")
    containers = [pod["spec"]["containers"][0] for _, _, pod in pod_templates(objects)]
    assert {each["spec"].get("replicas", 1) for _, each, _ in pod_templates(objects)} == {1}
    cpu = sum(parse_quantity(each["resources"]["requests"]["cpu"]) for each in containers)
    largest_cpu, _, _ = config.parse_size(settings_of(objects)["KIMO_TIERS"].split(",")[-1])
    assert (len(containers), float(cpu) + largest_cpu <= 1.5) == (11, True)


def test_without_workspaces_there_is_no_claim():
    objects = render_chart(workloads={"workspaces": {"enabled": False}})
    assert [key for key in objects if key[0] == "PersistentVolumeClaim"] == []
    assert settings_of(objects)["KIMO_WORKSPACE_CLAIM"] == "none"


def test_django_deploy_checks_pass_with_the_charts_settings(tmp_path):
    (web,) = render_chart()["Deployment", "kimo", "kimo-web"]["spec"]["template"]["spec"]["containers"]
    environ = {variable["name"]: variable["value"] for variable in web["env"] if "value" in variable}
    environ |= {"KIMO_HOME": str(tmp_path), "KIMO_SECRET_KEY": random_label(50)}
    command = [sys.executable, "-m", "kimo", "manage", "check", "--deploy", "--fail-level=DEBUG"]
    checked = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert checked.stdout + checked.stderr == "System check identified no issues (0 silenced).\n"


def test_the_chart_version_matches_the_package_version():
    chart = yaml.safe_load((ROOT / "deploy/chart/Chart.yaml").read_text())
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert (chart["version"], chart["appVersion"]) == (version, version)
