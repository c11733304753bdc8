from functools import partial
from typing import Any

from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.utils.html import format_html_join

from environments.catalog import forms, lifecycle, logs, upload_view
from environments.catalog.api import CYCLONEDX
from environments.catalog.models import Template
from kimo.console import problems, streams
from kimo.console.actions import Action
from kimo.console.display import link, link_to, preformatted
from kimo.console.model_admins import StateMachineAdmin
from kimo.console.results import Notice
from kimo.core.app_files import documents
from kimo.core.errors import NotFound
from kimo.core.storage import objects
from projects.access import MinRole, Scope

MAX_VERSIONS = 20
MAX_FINDINGS = 200
MAX_LOG_CHARACTERS = 2**18
NEW_VERSION = "It begins as a copy of this one. Workloads keep their version until they are deployed again."
State = Template.State


@admin.register(Template)
class TemplateAdmin(StateMachineAdmin):
    icon, sidebar = "description", ("Workloads", 70)
    about = "A template says what a workload runs. One catalog serves environments, instances and sessions."
    create_form = forms.NewTemplate
    other_create_forms = {
        "yaml": ("Write YAML", forms.NewTemplateAsYaml),
        "upload": ("Upload an archive", forms.UploadedTemplate),
    }
    seen_by, created_by = MinRole.PROJECT_MEMBER, MinRole.MEMBER
    list_display = ["name", "version", "organization", "state_label", "reason", "created_at"]
    list_select_related = ["organization"]
    search_fields = ["name", "=id", "digest", "organization__name"]
    fields = [
        *("id", "name", "digest", "organization", "state_label", "reason"),
        *("pinned_images", "starting_snapshot", "definition_yaml", "containerfile", "files", "created_at"),
    ]
    buttons = ["new_version", "edit_yaml", "cancel"]
    more_buttons = ["rebuild", "deprecate"]
    sections = ["console/template.html"]

    def get_urls(self) -> list[Any]:
        return [
            self.route("archives/", "archives", partial(upload_view.receive, self)),
            self.route("<str:pk>/build/", "build", partial(upload_view.describe_build, self)),
            self.route("<str:pk>/sbom/", "sbom", self.sbom_view),
            *super().get_urls(),
        ]

    def sbom_view(self, request: HttpRequest, pk: str) -> HttpResponseBase:
        """Download the SBOM of one of the version's images."""

        def respond(template: Template) -> HttpResponseBase:
            if not ((image := template.images.get(request.GET.get("image", ""))) and image.sbom):
                raise NotFound("No SBOM has been made of that image.")
            headers = {"Content-Disposition": f'attachment; filename="{template.name}.cdx.json"'}
            return HttpResponse(objects.get(image.sbom), content_type=CYCLONEDX, headers=headers)

        return streams.serve(self, request, pk, respond)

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
        images = (
            (
                image.pinned,
                "signed" if image.signed else "not signed",
                link(self.url("sbom", template.pk, image=name), "SBOM") if image.sbom else "",
            )
            for name, image in template.images.items()
        )
        return format_html_join("", "<p>{} ({}) {}</p>", images)

    def starting_snapshot(self, template: Template) -> str:
        return link_to("snapshots_snapshot", template.starting_snapshot_id)

    @admin.display(description="Definition")
    def definition_yaml(self, template: Template) -> str:
        stored = forms.editable_fields(template)
        shown = {name: value for name, value in stored.items() if name not in ("files", "containerfile")}
        return preformatted(documents.to_yaml(shown))

    def containerfile(self, template: Template) -> str:
        return preformatted(template.definition.containerfile or "")

    def files(self, template: Template) -> str:
        files = ((path, preformatted(text)) for path, text in sorted(template.definition.files.items()))
        return format_html_join("", "<details><summary>{}</summary>{}</details>", files) or "None"

    def _add_version(self, template: Template, scope: Scope, **fields: Any) -> Template | Notice:
        return forms.register(template.organization, scope, fields | {"keeps_registry_auth": True})

    new_version = Action(
        "New version", NEW_VERSION, by=MinRole.MEMBER, form=forms.NewVersionForm, submit_label="Create"
    )(_add_version)

    edit_yaml = Action(
        "New version as YAML",
        NEW_VERSION,
        by=MinRole.MEMBER,
        form=forms.NewVersionAsYaml,
        submit_label="Create",
    )(_add_version)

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
