from typing import Any

from django.contrib import admin

from environments.kinds.workspaces.launches import lifecycle
from environments.kinds.workspaces.launches.api import LaunchLinkInput
from environments.kinds.workspaces.models import LaunchLink
from environments.workloads.admin import WorkloadCreation
from kimo.console import inputs
from kimo.console.actions import MemberAction
from kimo.console.display import link
from kimo.console.filters import OrganizationFilter, ProjectFilter
from kimo.console.model_admins import ConsoleAdmin
from projects.access import MinRole, Scope


class NewLaunchLink(WorkloadCreation):
    serializer_class = LaunchLinkInput

    app_ttl_s = inputs.TextField(label="Sleeps after", help_text="With no visit for this long: 15m, 2h.")
    agent_ttl_s = inputs.TextField("Stays awake for", help_text="After a run, a terminal or a file transfer.")
    advanced = ["agent_ttl_s"]

    def create(self, **body: Any) -> LaunchLink:
        if "app_ttl_s" in body:
            body.setdefault("agent_ttl_s", body["app_ttl_s"])
        return lifecycle.create(self.find_project(body.pop("project")), **body)


@admin.register(LaunchLink)
class LaunchLinkAdmin(ConsoleAdmin):
    icon, sidebar = "rocket_launch", ("Workloads", 11)
    about = "A launch link gives each person with access to its project an environment of their own."
    create_form = NewLaunchLink
    seen_by = created_by = MinRole.PROJECT_MEMBER
    list_display = ["template_name", "organization", "project", "address", "created_at"]
    list_filter = [OrganizationFilter, ProjectFilter]
    list_select_related = ["organization", "project"]
    search_fields = ["template_name", "=id", "project__name", "organization__name"]
    fields = ["address", "id", "organization", "project", "template_name", "sleeps_after", "created_at"]
    buttons = ["remove"]

    def address(self, launch_link: LaunchLink) -> str:
        return link(launch_link.url, launch_link.url)

    def sleeps_after(self, launch_link: LaunchLink) -> str:
        return f"{max(launch_link.agent_ttl_s, launch_link.app_ttl_s):g} s"

    @MemberAction("Delete", "The link stops working. The environments that it has made stay.", danger=True)
    def remove(self, launch_link: LaunchLink, scope: Scope) -> None:
        lifecycle.delete(launch_link, actor=scope.actor)
