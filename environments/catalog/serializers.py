import math
from typing import Any

from rest_framework import serializers
from rest_framework.serializers import ValidationError

from billing.tiers import get_tier
from environments.catalog import fields, grants
from environments.catalog.definition import POOLED_KINDS, Definition
from environments.catalog.models import Template
from environments.catalog.pods import runtime_notice
from environments.catalog.reports import ImageSerializer, StepSerializer
from environments.runtime.spec import GUEST_PORT, MAX_GRACE_S
from kimo.core.api.fields import (
    ChoiceField,
    DurationField,
    Filters,
    Input,
    LabelField,
    OrNullField,
    VerbatimField,
)

DEFAULTS = Definition()
MAX_POOL_SIZE = 200
MAX_SERVICES = 8
NEEDED_FIELDS = {"base_image": "containerfile", "setup_from": "setup", "ready_file": "command"}
NULLABLE: dict[str, Any] = {"required": False, "allow_null": True}


class PortSerializer(Input):
    name = LabelField(max_length=15, required=False, help_text="The default is `web` for the first port.")
    port = serializers.IntegerField(min_value=1, max_value=65535)
    protocol = ChoiceField(["http", "tcp"], required=False)
    activity = ChoiceField(["app", "agent"], required=False, help_text="Which idle timer its traffic resets.")


class ReadinessSerializer(Input):
    path = fields.UrlPathField(**NULLABLE, help_text="With no path, the check is a TCP connection.")
    port = LabelField(**NULLABLE, help_text="A port's name or number.")
    period_s = DurationField(max_value=300, required=False)

    def validate_period_s(self, seconds: float) -> int:
        return math.ceil(seconds)  # Kubernetes takes whole seconds.


class RegistryAuthSerializer(Input):
    username = serializers.CharField(max_length=256)
    password = VerbatimField(max_length=16384)


class ProgramSerializer(Input):
    image = serializers.RegexField(
        r"^\S+\Z", max_length=512, **NULLABLE, error_messages={"invalid": "An image's name has no spaces."}
    )
    command = fields.CommandField(required=False)
    env = fields.VariablesField(required=False)

    def validate_image(self, image: str | None) -> str | None:
        """Reject a bare digest, which a node would look up among all its images, whoever owns them."""
        if image and image.lower().startswith(("sha256:", "sha384:", "sha512:")):
            raise ValidationError("Name its repository too, as in python@sha256:….")
        return image


class ServiceReadinessSerializer(ReadinessSerializer):
    port: Any = serializers.IntegerField(min_value=1, max_value=65535, **NULLABLE)


class ServiceSerializer(ProgramSerializer):
    name = LabelField(max_length=15)
    port = serializers.IntegerField(
        min_value=1, max_value=65535, **NULLABLE, help_text="The pod has it in $PORT_<NAME>."
    )
    readiness = ServiceReadinessSerializer(**NULLABLE)

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        """Require an image or a command, and a port for any readiness check to use."""
        if not (data.get("image") or data.get("command")):
            raise ValidationError("A service needs an `image` or a `command`.")
        if (readiness := data.get("readiness")) is not None:
            if not (readiness.get("port") or data.get("port")):
                raise ValidationError({"readiness": "It needs a port to check: give the service a `port`."})
            if readiness.get("port") == data.get("port"):
                readiness["port"] = None
        return data


class DefinitionSerializer(ProgramSerializer):
    containerfile = fields.ContainerfileField(**NULLABLE, help_text="In place of `image`.")
    context: Any = fields.DigestField(**NULLABLE, help_text="An archive for the build, in place of `files`.")
    base_image = serializers.RegexField(
        r"^\S+\Z", max_length=512, **NULLABLE, help_text="The image that `FROM localhost/base` means."
    )
    setup_from = LabelField(max_length=32, **NULLABLE, help_text="A version whose files `setup` begins with.")
    workspace_alias = serializers.RegexField(
        r"^/home/\w[\w.-]{0,63}\Z",
        **NULLABLE,
        error_messages={"invalid": "Must be a folder directly in /home, such as /home/user."},
        help_text="A second path to a session's workspace.",
    )
    workdir = fields.AbsolutePathField(**NULLABLE, help_text="Where E2B commands and terminals start.")
    ready_file = fields.AbsolutePathField(**NULLABLE, help_text="A session runs only once this file exists.")
    setup = fields.CommandField(required=False, help_text="Run once, to make each workspace's first files.")
    files = fields.FilesField(required=False)
    archive = fields.DigestField(**NULLABLE, help_text="An archive whose files each workspace begins with.")
    boot_check = serializers.BooleanField(
        required=False, help_text="Whether a new version must start once before it is ready."
    )
    stop_grace_s = DurationField(max_value=MAX_GRACE_S, **NULLABLE, help_text="From SIGTERM to SIGKILL.")
    max_busy_s = DurationField(
        min_value=0, required=False, help_text="How long CPU use alone keeps an environment awake."
    )
    idle_paths = serializers.ListField(
        child=fields.UrlPathField(),
        max_length=4,
        required=False,
        help_text="Where the app reports its activity.",
    )
    ports = serializers.ListField(child=PortSerializer(), max_length=16, required=False)
    readiness = ReadinessSerializer(**NULLABLE)
    quiet_paths = serializers.ListField(child=fields.UrlPathField(), max_length=32, required=False)
    tier = serializers.IntegerField(required=False)
    egress = fields.EgressField(required=False)
    unhealthy_threshold = serializers.IntegerField(min_value=1, max_value=100, required=False)
    pool_size = serializers.IntegerField(min_value=0, max_value=MAX_POOL_SIZE, required=False)
    pool_for = ChoiceField(POOLED_KINDS, required=False)
    ttl = DurationField(required=False)
    max_ttl = DurationField(required=False)
    max_instances = serializers.IntegerField(min_value=1, max_value=10**6, **NULLABLE)
    services = serializers.ListField(child=ServiceSerializer(), max_length=MAX_SERVICES, required=False)
    user = fields.UserField(min_value=0, max_value=2**31 - 1, **NULLABLE)
    capabilities = fields.CapabilitiesField(max_length=64, required=False)
    flag_file = fields.FlagFileField(max_length=1024, **NULLABLE)
    flag_prefix = serializers.RegexField(
        r"^[A-Za-z0-9_-]+\Z",
        max_length=32,
        required=False,
        error_messages={"invalid": "Use letters, digits, - and _. Kimo adds the braces."},
    )


class TemplateInput(DefinitionSerializer):
    name = LabelField(max_length=40)
    registry_auth = RegistryAuthSerializer(required=False, help_text="Stored encrypted, and never shown.")

    def validate_tier(self, tier: int) -> int:
        get_tier(tier)
        return tier

    def validate_stop_grace_s(self, seconds: float | None) -> int | None:
        return math.ceil(seconds) if seconds else None  # Kubernetes takes whole seconds.

    def validate_ports(self, ports: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Give each unnamed port its default name, and reject repeated names and numbers."""
        for index, port in enumerate(ports):
            port.setdefault("name", f"port-{port['port']}" if index else "web")
        for field in ("name", "port"):
            if len({port[field] for port in ports}) < len(ports):
                raise ValidationError(f"Two ports have the same {field}.")
        return ports

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        """Check the rules that span fields, name the readiness port, and fill in the default `ttl`."""
        ports = data.get("ports", [])
        if readiness := data.get("readiness"):
            names = {str(port[key]): port["name"] for port in ports for key in ("port", "name")}
            if not names:
                raise ValidationError({"readiness": "It needs a port to check: add one to `ports`."})
            if (given := readiness.get("port")) and given not in names:
                raise ValidationError({"readiness": f"There is no port {given[:50]!r} in `ports`."})
            readiness["port"] = names.get(given)
        self._check_listeners([*ports, *data.get("services", [])])
        if data.get("pool_size") and data.get("pool_for", DEFAULTS.pool_for) == "environments":
            grants.check_environment(data.get("user"))
        grants.check_privileges(data.get("user"), data.get("capabilities", ()))
        if flag_file := data.get("flag_file"):
            try:
                fields.check_path_conflicts({*data.get("files", ()), flag_file})
            except ValidationError as error:
                raise ValidationError({"flag_file": error.detail}) from None
        if data.get("image") and data.get("containerfile"):
            raise ValidationError({"containerfile": "Give this or an `image`, and not both."})
        if data.get("context") and not (data.get("containerfile") or data.get("setup")):
            raise ValidationError({"context": "It needs a `containerfile` to be built with, or a `setup`."})
        for name, needed in NEEDED_FIELDS.items():
            if data.get(name) and not data.get(needed):
                raise ValidationError({name: f"It needs a `{needed}`."})
        has_http_port = any(port.get("protocol", "http") == "http" for port in ports)
        if data.get("idle_paths") and not has_http_port:
            raise ValidationError({"idle_paths": "They need an HTTP port: add one to `ports`."})
        if "registry_auth" in data and not (data.get("image") or data.get("base_image")):
            raise ValidationError({"registry_auth": "It needs an `image` to log in for."})
        max_ttl = data.get("max_ttl", DEFAULTS.max_ttl)
        if data.setdefault("ttl", min(DEFAULTS.ttl, max_ttl)) > max_ttl:
            raise ValidationError({"ttl": f"It is longer than max_ttl, which is {max_ttl:g} s."})
        return data

    def _check_listeners(self, listeners: list[dict[str, Any]]) -> None:
        """Raise ValidationError if ports and services share a name or a number, or use the guest's port."""
        for field in ("name", "port"):
            values = [each[field] for each in listeners if each.get(field)]
            if len(set(values)) < len(values):
                raise ValidationError({"services": f"A service has the same {field} as another, or a port."})
        if any(each.get("port") == GUEST_PORT for each in listeners):
            raise ValidationError({"ports": f"Port {GUEST_PORT} is reserved for Kimo's guest."})


class TemplateSerializer(DefinitionSerializer):
    id = serializers.CharField()
    organization = serializers.CharField(source="organization_id")
    name = serializers.CharField()
    state = serializers.ChoiceField(Template.State.choices)
    reason = serializers.CharField()
    digest = serializers.CharField(help_text="The digest of its definition and, once resolved, its images.")
    steps = StepSerializer(many=True)
    images = ImageSerializer(many=True, source="image_list")
    starting_snapshot_id = OrNullField()
    notice = serializers.SerializerMethodField(help_text="Where this runtime departs from the definition.")
    created_at = serializers.DateTimeField()

    def get_fields(self) -> dict[str, serializers.Field]:
        """Return the fields, with those of the definition last and read from `template.definition`."""
        all_fields = super().get_fields()
        for name in Definition.__struct_fields__:
            all_fields[name] = all_fields.pop(name)
            all_fields[name].source = f"definition.{name}"
        return all_fields

    def get_notice(self, template: Template) -> str | None:
        return runtime_notice(template)


class TemplateQuery(Filters):
    state = ChoiceField(Template.State.values)
    name = LabelField()
