import json

from django.contrib import admin
from django.utils.html import format_html_join

from environments.catalog import lifecycle
from environments.catalog.models import Template
from kimo.core.console import StateMachineAdmin, console_action, preformatted


@admin.register(Template)
class TemplateAdmin(StateMachineAdmin):
    list_display = ["__str__", "organization", "state_label", "created_at"]
    list_filter = ["state"]
    list_select_related = ["organization"]
    search_fields = ["name", "=id"]
    readonly_fields = fields = [
        *("id", "name", "digest", "organization", "state_label", "reason"),
        *("contents", "files", "created_at"),
    ]
    actions_detail = ["deprecate"]

    @admin.display(description="Definition")
    def contents(self, template: Template) -> str:
        shown = {name: value for name, value in template.stored_definition.items() if name != "files"}
        return preformatted(json.dumps(shown, indent=2, ensure_ascii=False))

    def files(self, template: Template) -> str:
        files = ((path, preformatted(text)) for path, text in sorted(template.definition.files.items()))
        return format_html_join("", "<details><summary>{}</summary>{}</details>", files) or "None"

    @console_action(
        "Deprecate",
        "The name stops resolving to this version. What runs it already is untouched.",
        when=lambda template: template.state == Template.State.READY,
        danger=True,
    )
    def deprecate(self, template: Template, actor: str) -> None:
        lifecycle.deprecate(template, actor=actor)
