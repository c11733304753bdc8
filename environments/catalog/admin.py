import json
from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html_join

from environments.catalog import lifecycle, logs
from environments.catalog.models import Template
from kimo.core.console import StateMachineAdmin, console_action, link_to, page_of, preformatted

MOST_VERSIONS = 20
MOST_FINDINGS = 200
MOST_LOG_CHARACTERS = 2**18
State = Template.State


@admin.register(Template)
class TemplateAdmin(StateMachineAdmin):
    list_display = ["__str__", "organization", "state_label", "reason", "created_at"]
    list_filter = ["state"]
    list_select_related = ["organization"]
    search_fields = ["name", "=id"]
    readonly_fields = fields = [
        *("id", "name", "digest", "organization", "state_label", "reason"),
        *("pinned_images", "begins_as", "contents", "containerfile", "files", "created_at"),
    ]
    actions_detail = ["rebuild", "cancel", "deprecate"]
    change_form_outer_after_template = "console/template.html"

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        shown = {
            "pinned_images": obj.images,
            "begins_as": obj.starting_snapshot_id,
            "containerfile": obj.definition.containerfile,
        }
        return [name for name in self.fields if shown.get(name, True)]

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], **kwargs: Any) -> Any:
        template = kwargs["obj"]
        versions = Template.objects.filter(organization=template.organization_id, name=template.name)
        context |= {
            "versions": versions.order_by("-created_at")[:MOST_VERSIONS],
            "findings": template.findings.order_by("pk")[:MOST_FINDINGS],
            "findings_count": template.findings.count(),
            "log": logs.text(template)[-MOST_LOG_CHARACTERS:],
        }
        return super().render_change_form(request, context, **kwargs)

    @admin.display(description="Images")
    def pinned_images(self, template: Template) -> str:
        images = ((image.pinned, "signed" if image.signed else "not signed") for image in template.image_list)
        return format_html_join("", '<p style="overflow-wrap: anywhere">{} ({})</p>', images)

    def begins_as(self, template: Template) -> str:
        return link_to("snapshots_snapshot", template.starting_snapshot_id)

    @admin.display(description="Definition")
    def contents(self, template: Template) -> str:
        stored = template.stored_definition
        shown = {name: value for name, value in stored.items() if name not in ("files", "containerfile")}
        return preformatted(json.dumps(shown, indent=2, ensure_ascii=False))

    def containerfile(self, template: Template) -> str:
        return preformatted(template.definition.containerfile or "")

    def files(self, template: Template) -> str:
        files = ((path, preformatted(text)) for path, text in sorted(template.definition.files.items()))
        return format_html_join("", "<details><summary>{}</summary>{}</details>", files) or "None"

    @console_action(
        "Rebuild",
        "This makes a new version of the same definition, which replaces the ready one.",
        when=lambda template: template.state != State.BUILDING,
    )
    def rebuild(self, template: Template, actor: str) -> str:
        return page_of(lifecycle.rebuild(template, actor=actor, by_staff=True))

    @console_action(
        "Cancel build",
        "This version fails, and the one before it stays ready.",
        when=lambda template: template.state == State.BUILDING,
        danger=True,
    )
    def cancel(self, template: Template, actor: str) -> None:
        lifecycle.cancel(template, actor=actor)

    @console_action(
        "Deprecate",
        "The name stops resolving to this version. What runs it already is untouched.",
        when=lambda template: template.state == State.READY,
        danger=True,
    )
    def deprecate(self, template: Template, actor: str) -> None:
        lifecycle.deprecate(template, actor=actor)
