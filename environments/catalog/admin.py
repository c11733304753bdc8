import json

from django.contrib import admin

from environments.catalog import lifecycle
from environments.catalog.models import Template
from kimo.core.console import StateMachineAdmin, console_action, preformatted


@admin.register(Template)
class TemplateAdmin(StateMachineAdmin):
    list_display = ["__str__", "organization", "state_label", "created_at"]
    list_filter = ["state"]
    list_select_related = ["organization"]
    search_fields = ["name", "=id"]
    fields = ["id", "name", "digest", "organization", "state_label", "reason", "contents", "created_at"]
    readonly_fields = fields
    actions_detail = ["deprecate"]

    @admin.display(description="Definition")
    def contents(self, template: Template) -> str:
        return preformatted(json.dumps(template.stored_definition, indent=2, ensure_ascii=False))

    @console_action(
        "Deprecate",
        "The name stops resolving to this version. What runs it already is untouched.",
        when=lambda template: template.state == Template.State.READY,
        danger=True,
    )
    def deprecate(self, template: Template, actor: str) -> None:
        lifecycle.deprecate(template, actor=actor)
