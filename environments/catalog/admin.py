import json
from typing import Any

from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest
from django.utils.html import format_html_join

from environments.catalog import lifecycle, logs
from environments.catalog.models import Template
from environments.catalog.serializers import TemplateInput
from kimo.console import forms, problems
from kimo.console.actions import Action
from kimo.console.display import link_to, preformatted
from kimo.console.model_admins import StateMachineAdmin
from kimo.core.api.parsing import parse_object
from kimo.core.errors import Invalid
from projects.access import MinRole, Scope

MAX_VERSIONS = 20
MAX_FINDINGS = 200
MAX_LOG_CHARACTERS = 2**18
State = Template.State
EXAMPLE = """{
  "name": "site",
  "command": "exec python3 -m http.server $PORT -b $HOST",
  "files": {"index.html": "hello"},
  "ports": [{"port": 8000}]
}"""


class NewTemplate(forms.CreateForm):
    serializer_class = TemplateInput
    definition = forms.TextareaField(
        rows=18,
        initial=EXAMPLE,
        help_text="JSON, as the API takes it. A name that exists gets a new version.",
    )

    def body(self) -> dict[str, Any]:
        """Return the form's JSON definition as an API request body. Raises Invalid if it is not an object."""
        try:
            return parse_object(self.cleaned_data["definition"].encode())
        except Invalid as error:
            raise Invalid.field("definition", error.message.replace("The body", "It")) from None

    def create(self, **body: Any) -> Template:
        scope = self.scope
        return lifecycle.register(self.organization, actor=scope.actor, by_staff=scope.staff, **body)[0]


@admin.register(Template)
class TemplateAdmin(StateMachineAdmin):
    icon, sidebar = "description", ("Workloads", 70)
    about = "A template says what a workload runs. One catalog serves environments, instances and sessions."
    create_form = NewTemplate
    seen_by, created_by = MinRole.PROJECT_MEMBER, MinRole.MEMBER
    list_display = ["name", "version", "organization", "state_label", "reason", "created_at"]
    list_select_related = ["organization"]
    search_fields = ["name", "=id", "digest", "organization__name"]
    fields = [
        *("id", "name", "digest", "organization", "state_label", "reason"),
        *("pinned_images", "starting_snapshot", "definition_json", "containerfile", "files", "created_at"),
    ]
    actions_detail = ["rebuild", "cancel", "deprecate"]
    change_form_outer_after_template = "console/template.html"

    def problem_filter(self) -> Q:
        return problems.failed_recently(Template)

    def optional_fields(self, instance: Template) -> dict[str, object]:
        return {
            "pinned_images": instance.images,
            "starting_snapshot": instance.starting_snapshot_id,
            "containerfile": instance.definition.containerfile,
        }

    def page_context(self, request: HttpRequest, instance: Template) -> dict[str, Any]:
        """Return the newest versions of the template's name, and this version's findings and build log."""
        versions = Template.objects.filter(organization=instance.organization_id, name=instance.name)
        return {
            "versions": versions.order_by("-created_at")[:MAX_VERSIONS],
            "findings": instance.findings.order_by("pk")[:MAX_FINDINGS],
            "findings_count": instance.findings.count(),
            "log": logs.read_text(instance)[-MAX_LOG_CHARACTERS:],
        }

    def version(self, template: Template) -> str:
        """Return the first hex digits of the version's digest."""
        return str(template).partition(":")[2]

    @admin.display(description="Images")
    def pinned_images(self, template: Template) -> str:
        images = ((image.pinned, "signed" if image.signed else "not signed") for image in template.image_list)
        return format_html_join("", '<p style="overflow-wrap: anywhere">{} ({})</p>', images)

    def starting_snapshot(self, template: Template) -> str:
        return link_to("snapshots_snapshot", template.starting_snapshot_id)

    @admin.display(description="Definition")
    def definition_json(self, template: Template) -> str:
        stored = template.stored_definition
        shown = {name: value for name, value in stored.items() if name not in ("files", "containerfile")}
        return preformatted(json.dumps(shown, indent=2, ensure_ascii=False))

    def containerfile(self, template: Template) -> str:
        return preformatted(template.definition.containerfile or "")

    def files(self, template: Template) -> str:
        files = ((path, preformatted(text)) for path, text in sorted(template.definition.files.items()))
        return format_html_join("", "<details><summary>{}</summary>{}</details>", files) or "None"

    @Action(
        "Rebuild",
        "This makes a new version of the same definition, which replaces the ready one.",
        by=MinRole.MEMBER,
        when=lambda template: template.state != State.BUILDING,
    )
    def rebuild(self, template: Template, scope: Scope) -> Template:
        return lifecycle.rebuild(template, actor=scope.actor, by_staff=scope.staff)

    cancel = Action(
        "Cancel build",
        "This version fails, and the one before it stays ready.",
        by=MinRole.MEMBER,
        when=lambda template: template.state == State.BUILDING,
        danger=True,
    ).calls(lifecycle.cancel)

    deprecate = Action(
        "Deprecate",
        "The name stops resolving to this version. Workloads that use it are not affected.",
        by=MinRole.MEMBER,
        when=lambda template: template.state == State.READY,
        danger=True,
    ).calls(lifecycle.deprecate)
