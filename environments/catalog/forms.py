"""The console's forms for templates: as fields, as YAML, and as an uploaded archive."""

import re
import shlex
from typing import Any

from django import forms as django_forms
from django.conf import settings
from django.forms.utils import flatatt
from django.urls import reverse
from django.utils.html import format_html
from django.utils.safestring import SafeString

from billing.tiers import get_tier
from environments.catalog import lifecycle
from environments.catalog.models import Template
from environments.catalog.serializers import POOLED_KINDS, TemplateInput
from kimo.console import forms, inputs
from kimo.console.results import Notice
from kimo.core import crypto
from kimo.core.app_files import definitions, documents
from kimo.core.app_files.errors import InvalidFile
from kimo.core.errors import Invalid
from projects.access import MinRole, Scope
from projects.models import Organization

SOURCE_NAME = "The definition"
EXAMPLE = """name: site
command: exec python3 -m http.server $PORT -b $HOST
files:
  index.html: hello
ports:
  - port: 8000
"""
LISTED = ("listed", "Only the destinations below")


def destinations_field() -> inputs.TextField:
    return inputs.TextField(help_text="Such as pypi.org *.pythonhosted.org 203.0.113.0/24.")


def read_egress(form: forms.ConsoleForm) -> str | list[str]:
    """Return the choice in a form's `egress`, or the list in its `destinations` if that was chosen."""
    choice, entries = form.cleaned_data["egress"], form.cleaned_data["destinations"].replace(",", " ").split()
    if choice != LISTED[0] and entries and "destinations" in form.changed_data:
        raise Invalid.field("destinations", f'To use these, set the network to "{LISTED[1]}".')
    return entries if choice == LISTED[0] else choice


def initial_egress(stored: bool | list[str]) -> dict[str, str]:
    """Return the values that a form's `egress` and `destinations` show for a stored `egress`."""
    if isinstance(stored, bool):
        return {"egress": str(stored).lower(), "destinations": ""}
    return {"egress": LISTED[0], "destinations": " ".join(stored)}


def with_egress(body: dict[str, Any], form: forms.ConsoleForm) -> dict[str, Any]:
    """Return the body with the form's `egress` in place of its two fields, or with none if that is blank."""
    others = {name: value for name, value in body.items() if name not in ("egress", "destinations")}
    return others if (allowed := read_egress(form)) == "" else others | {"egress": allowed}


def tier_choices() -> list[tuple[str, str]]:
    """Return the number and the size of each tier."""
    numbers = range(1, len(settings.TIERS) + 1)
    return [
        (str(each), "{}: {:g} CPU, {} MiB, {} MiB of disk".format(each, *get_tier(each))) for each in numbers
    ]


def editable_fields(template: Template) -> dict[str, Any]:
    """Return the version's name and definition as the API takes them."""
    stored = {name: value for name, value in template.stored_definition.items() if name != "format"}
    return {"name": template.name, **stored}


def register(organization: Organization, scope: Scope, fields: dict[str, Any]) -> Template | Notice:
    """Make a version of a template, and say so if the definition is that of an existing one."""
    template, is_new = lifecycle.register(organization, actor=scope.actor, by_staff=scope.staff, **fields)
    if not is_new:
        return Notice.warning("No new version was made, because this one has the same definition.", template)
    return template


class DefinitionFields(forms.ConsoleForm):
    """The parts of a definition that most templates need. YAML has all of them."""

    serializer_class = TemplateInput
    advanced = ["containerfile", "pool_size", "pool_for", "ttl", "max_ttl", "max_instances", "flag_prefix"]

    image = inputs.TextField(help_text="Such as python:3.13. Empty means Kimo's default image.")
    command = inputs.TextareaField(rows=2, help_text="For the shell. A server listens on $HOST and $PORT.")
    ports = inputs.TextField(help_text="Such as 8000, or for several: 8000 1337/tcp.")
    setup = inputs.TextareaField(rows=2, help_text="Run once, to make each workspace's first files.")
    env = inputs.EnvLinesField("Variables")
    tier = inputs.SelectField(choices=tier_choices, required=False)
    egress = inputs.SelectField(
        "Network", choices=[("false", "None"), ("true", "The internet"), LISTED], required=False
    )
    destinations = destinations_field()
    containerfile = inputs.TextareaField(rows=6, help_text="It is built, in place of an image.")
    pool_size = inputs.TextField(help_text="How many spares are kept running, so that a start is warm.")
    pool_for = inputs.SelectField(
        choices=[("", "The default"), *((each, each) for each in POOLED_KINDS)], required=False
    )
    ttl = inputs.TextField("An instance lasts", help_text="Such as 30m.")
    max_ttl = inputs.TextField("An instance lasts at most")
    max_instances = inputs.TextField("Instances at a time")
    flag_prefix = inputs.TextField()

    def parse_ports(self, text: str, present: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return the typed ports. One that is among the `present` ones keeps its name and its activity."""
        by_number, ports = {each["port"]: each for each in present}, []
        for word in text.replace(",", " ").lower().split():
            if not (match := re.fullmatch(r"([0-9]{1,5})(?:/(http|tcp))?", word)):
                raise Invalid.field("ports", f"{word[:50]!r} is not a port such as 8000 or 1337/tcp.")
            ports.append(
                by_number.get(int(match[1]), {}) | {"port": int(match[1]), "protocol": match[2] or "http"}
            )
        return ports


class NewTemplate(forms.CreateForm, DefinitionFields):
    field_order = ["name"]
    name = inputs.TextField(required=True, help_text="A name that exists gets a new version.")

    def body(self) -> dict[str, Any]:
        return with_egress(super().body(), self) | {"ports": self.parse_ports(self.cleaned_data["ports"], [])}

    def create(self, **body: Any) -> Template | Notice:
        return register(self.organization, self.scope, body)


class NewVersionForm(DefinitionFields):
    """Starts from a version's definition. What the user leaves alone, or the form lacks, is copied."""

    def prepare(self) -> None:
        stored = editable_fields(self.instance)
        self.initial = {name: stored.get(name, "") for name in self.fields} | {
            "command": _to_shell(stored.get("command", [])),
            "setup": _to_shell(stored.get("setup", [])),
            "ports": " ".join(map(_describe_port, stored.get("ports", []))),
            "tier": self.instance.definition.tier,
            **initial_egress(stored.get("egress", False)),
        }
        if (tier := str(self.initial["tier"])) not in dict(tier_choices()):  # Or the list would show another.
            self.set_choices("tier", [(tier, f"{tier}: no longer offered"), *tier_choices()])
        for field in self.fields.values():
            field.show_hidden_initial = True

    def body(self) -> dict[str, Any]:
        stored = editable_fields(self.instance)
        changed = {name: self.cleaned_data[name] for name in self.changed_data}
        if "ports" in changed:
            changed["ports"] = self.parse_ports(changed["ports"], stored.get("ports", []))
        merged = stored | (
            with_egress(changed, self) if {"egress", "destinations"} & changed.keys() else changed
        )
        return {name: value for name, value in merged.items() if value != ""}


class YamlFields(forms.ConsoleForm):
    definition = inputs.TextareaField(
        required=True, rows=20, strip=False, initial=EXAMPLE, help_text="YAML or JSON, as in a kimo.yaml."
    )

    def validate_body(self) -> dict[str, Any]:
        """Return the definition as the API validates it, or raise Invalid with the line of each fault."""
        try:
            document = documents.parse_one(self.cleaned_data["definition"], SOURCE_NAME)
            serializer = TemplateInput(data=definitions.expand_typed(document))
        except InvalidFile as error:
            raise Invalid.field("definition", error.message) from error
        if not serializer.is_valid():
            raise Invalid("The definition is not valid.", {"definition": document.explain(serializer.errors)})
        return dict(serializer.validated_data)


class NewTemplateAsYaml(forms.CreateForm, YamlFields):
    def create(self, **body: Any) -> Template | Notice:
        return register(self.organization, self.scope, body)


class NewVersionAsYaml(YamlFields):
    def prepare(self) -> None:
        self.initial = {"definition": documents.to_yaml(editable_fields(self.instance))}


class ArchiveInput(django_forms.Widget):
    """A file chooser that the form does not send. A script uploads its file, and fills in a receipt."""

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> SafeString:
        html = (
            '<input type="file" accept=".zip,.tar,.gz,.tgz" data-archive="{}"{}>'
            '<input type="hidden" name="{}" value="{}"><p role="status" data-progress>{}</p>'
        )
        url, attributes = reverse("admin:catalog_template_archives"), self.build_attrs(self.attrs, attrs)
        status = "The archive that you chose has been uploaded." if value else ""
        return format_html(html, url, flatatt(attributes), name, value or "", status)


class UploadFields(forms.ConsoleForm):
    """Takes an app as an archive. The template that is made of it becomes the body's `template`."""

    advanced = ["app_command", "app_port"]
    is_archive_required = True

    archive = django_forms.CharField(
        required=False, widget=ArchiveInput, help_text="A .zip or .tar.gz of the app's folder."
    )
    app_command = inputs.TextField(
        "Command", help_text="If the archive has no kimo.yaml, Containerfile or Procfile."
    )
    app_port = inputs.TextField("Port", help_text="If the app listens on a fixed one.")

    def upload_to(self, organization_id: str) -> None:
        """Name the organization that gets the template, or drop the fields if the user may not make one."""
        if not self.scope.has_role(MinRole.MEMBER, organization_id):
            for name in UploadFields.base_fields:
                del self.fields[name]
            return
        self.fields["archive"].widget.attrs["data-organization"] = organization_id

    def body(self) -> dict[str, Any]:
        body = {name: value for name, value in super().body().items() if name not in UploadFields.base_fields}
        overrides = [self.cleaned_data.get(name, "") for name in UploadFields.advanced]
        if not (receipt := self.cleaned_data.get("archive")):
            if self.is_archive_required or "template" not in body:
                raise Invalid.field(
                    "archive",
                    "Choose an archive." if self.is_archive_required else "Choose an archive, or a template.",
                )
            if any(overrides):
                raise Invalid.field("archive", "A command and a port apply only to an archive. Choose one.")
            return body
        try:
            uploaded = crypto.unseal(receipt.encode("ascii", "replace").decode(), upload_context(self.scope))
        except crypto.SecretUnreadable:
            raise Invalid.field("archive", "Choose the archive again.") from None
        if uploaded["overrides"] != overrides:
            raise Invalid.field("archive", "Choose the archive again, since its command or port has changed.")
        self.notes = uploaded["notes"]
        return body | {
            "template": uploaded["template"],
            "secret_env": uploaded["secret_env"] | body.get("secret_env", {}),
        }


class UploadedTemplate(forms.CreateForm, UploadFields):
    about = "Kimo makes a template of an app's folder, as `kimo deploy` does. It starts nothing."
    name = inputs.TextField(
        help_text="Unless the archive's kimo.yaml has one. The default is the archive's name."
    )

    def validate_body(self) -> dict[str, Any]:
        return {"template": self.body()["template"]}

    def create(self, **body: Any) -> Template:
        return lifecycle.resolve(self.organization.pk, body["template"])


def upload_context(scope: Scope) -> str:
    """Return what an upload's receipt is sealed with. It holds secrets, for this login alone."""
    return f"upload\n{scope.session_key}"


def _to_shell(arguments: list[str]) -> str:
    return arguments[2] if len(arguments) == 3 and arguments[:2] == ["sh", "-c"] else shlex.join(arguments)


def _describe_port(port: dict[str, Any]) -> str:
    return f"{port['port']}/tcp" if port.get("protocol") == "tcp" else str(port["port"])
