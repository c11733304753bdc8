"""What is wrong stays visible in the console until it is over, and whatever a list shows can be found."""

import html
from datetime import timedelta

import pytest
from django.apps import apps
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Permission
from django.utils import timezone
from django.utils.html import strip_tags

from billing.models import Invoice
from environments.kinds.workspaces.models import Environment
from environments.nodes.models import Node
from environments.workloads import charts, resource_usage
from environments.workloads.resource_usage import ResourceSample
from kimo.console.links import changelist_url, detail_url
from kimo.console.model_admins import console_admins
from tests.support.console import HTMX_HEADERS, action_url, logged_in_client, post_action
from tests.support.runtimes import row_of

PARTS = [("outages", "</div>"), ("problems", "</section>")]


@pytest.fixture
def superuser(organization):
    return logged_in_client(is_staff=True, is_superuser=True)


def problems(client):
    """Return the text of the front page's outages and of its panel of what needs attention."""
    page = client.get("/admin/").text
    parts = (page.partition(f'id="{name}"')[2].partition(end)[0] for name, end in PARTS)
    return " ".join(html.unescape(strip_tags("".join(parts))).split())


def test_an_app_that_crashed_and_went_to_sleep_needs_attention(api, organization):
    member, environment = logged_in_client(organization), api.environment(name="shop")
    Environment.objects.update(problem="Its command exited with code 1")
    environment.do("suspend")
    assert "shop" in problems(member)
    for page in (problems(member), member.get(detail_url(row_of(environment))).text):
        assert "Its command exited with code 1" in page
    assert "crashed" in member.get(changelist_url(Environment, state="attention")).text
    environment.delete()
    assert "All is well" in problems(member)


def test_a_full_disk_and_a_full_quota_show_until_there_is_room(api, staff, organization):
    member, environment = logged_in_client(organization), api.environment(name="shop")
    api.environment({"tier": 2}, name="roomy").do("suspend")
    Environment.objects.update(workspace_bytes=row_of(environment).disk_limit_bytes)
    assert "roomy" not in problems(member)
    staff.patch(f"organizations/{organization.pk}", json={"quota": {"workloads": 1, "cpu": 50}})
    assert "Its disk is full" in problems(member)
    assert "Its quota is used up (Workloads: 1)" in problems(member)
    assert "Its disk is full" in member.get(detail_url(row_of(environment))).text
    Environment.objects.update(workspace_bytes=1)
    environment.do("suspend")
    assert "All is well" in problems(member)


def test_a_closed_node_and_a_silent_meter_show_with_the_way_back(superuser, organization):
    node = Node(name="only", cpu=1, memory_mib=1).save_new(reason="Found", actor="test")
    Node.objects.update(state="ready", meter_is_silent=True)
    assert "Its meter has gone silent" in problems(superuser)
    for button, way_back in [("cordon", "uncordon"), ("drain", "uncordon")]:
        warning = f"nothing can start or wake until you {way_back} it"
        assert warning in superuser.get(action_url(node, button), headers=HTMX_HEADERS).text
    post_action(superuser, node, "cordon")
    assert "until it is uncordoned. Its meter has gone silent" in problems(superuser)
    assert "No node takes work, so nothing starts or wakes. Staff can" in problems(
        logged_in_client(organization)
    )
    Node.objects.update(state="retired")
    assert [each.action.label for each in superuser.get(detail_url(node)).context["buttons"]] == ["Readmit"]


def test_a_meter_that_cannot_list_pods_shows_its_cause_before_it_counts_as_silent(superuser, organization):
    node = Node(name="only", cpu=1, memory_mib=1).save_new(reason="Found", actor="test")
    Node.objects.update(state="ready", meter_problem="The kubelet answered <b>403</b>")

    assert "is not being charged. The kubelet answered" in problems(superuser)
    assert "answered &lt;b&gt;403" in superuser.get(detail_url(node)).text


def test_a_workload_on_a_draining_node_says_when_its_pod_ends(api, staff, runtime, organization):
    instance, member = api.instance(), logged_in_client(organization)
    runtime.settle(instance, "Running")
    page, node = detail_url(row_of(instance)), runtime.node(staff, instance.pods()[0]["node"])
    assert "being drained" not in member.get(page).text
    Node.objects.filter(pk=node.id).update(state="draining", deadline="2100-01-31T18:00Z")
    assert "being drained, so its pod ends by 2100-01-31 18:00 UTC" in member.get(page).text


def test_an_environment_with_no_http_port_shows_no_address(api, superuser):
    page = superuser.get(detail_url(row_of(api.environment({"ports": []}))))
    assert "field-address" not in page.text
    assert "Open" not in [each.action.label for each in page.context["buttons"]]


def test_each_list_finds_a_row_by_each_name_that_it_shows(samples, staff, superuser):
    staff.post(f"invoices/{samples[Invoice].pk}:finalize").raise_for_status()
    names = {
        "name",
        "person",
        "team",
        "subject_name",
        "event",
        "webhook",
        "template",
        "template_name",
        "invoice",
    }
    searched = 0
    for pages in console_admins():
        for row in superuser.get(changelist_url(pages.model)).context["listing"].rows():
            first = [] if row.cells[0].name == "created_at" else row.cells[:1]
            for cell in {*first, *(each for each in row.cells if each.name in names)}:
                text = (
                    html.unescape(strip_tags(cell.value)) if hasattr(cell.value, "__html__") else cell.value
                )
                if text not in ("", "-"):
                    found = superuser.get(changelist_url(pages.model, q=text)).context["cl"].result_list
                    assert row.instance in found, (pages.model, cell.name, text)
                    searched += 1
    assert searched > 60


def test_staff_who_may_only_view_a_workload_get_its_log_and_neither_terminal_nor_files(api):
    create_permissions(apps.get_app_config("workspaces"), verbosity=0)
    viewer, page = logged_in_client(is_staff=True), detail_url(row_of(api.environment()))
    viewer.user.user_permissions.add(Permission.objects.get(codename="view_environment"))
    assert [tab.label for tab in viewer.get(page).context["tabs"]] == ["Overview", "Logs"]
    for name in ("terminal", "terminals", "terminals/ter-1", "files", "file", "run"):
        assert viewer.post(page.replace("change", name)).status_code == 403, name


def test_a_chart_is_scaled_to_the_tier_and_has_a_gap_where_nothing_ran(api):
    environment = row_of(api.environment())
    limits, now = resource_usage.get_limits(environment), timezone.now()
    for seconds_ago, share in [(600, 0.25), (595, 0.5), (5, 0.5), (0, 2)]:
        sample = ResourceSample(
            now - timedelta(seconds=seconds_ago), None, int(limits.memory_bytes * share), 0
        )
        resource_usage.append_samples({environment.pk: sample})
    cpu, memory, disk = charts.build_charts(resource_usage.read_history(environment))
    heights = [[point.partition(",")[2] for point in area.split()] for area in memory.areas]
    assert heights == [["100.0", "75.0", "50.0", "100.0"], ["100.0", "50.0", "0.0", "100.0"]]
    assert (memory.minutes, memory.is_nearly_full, disk.is_nearly_full) == (10, True, False)
    assert (cpu.now, cpu.areas) == ("", [])
