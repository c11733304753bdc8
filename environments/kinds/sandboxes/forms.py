"""The console's forms for sessions."""

from typing import Any

from environments.catalog.forms import destinations_field, tier_choices, with_egress
from environments.catalog.lifecycle import BASE
from environments.kinds.sandboxes import lifecycle, restarts, serializers
from environments.kinds.sandboxes.egress.forms import network_field
from environments.kinds.sandboxes.models import Session
from environments.snapshots.admin import find_to_start_from, snapshot_choices
from environments.volumes.inputs import MountLinesField
from environments.volumes.models import Volume
from environments.workloads.admin import WorkloadCreation, template_choices
from kimo.console import forms, inputs

SAVE_OR_NOT = [("true", "Keep them in a snapshot, which is charged"), ("false", "Remove them")]


class NewSession(WorkloadCreation):
    serializer_class = serializers.SessionInput
    advanced = [
        *("tier", "volume_id", "volume_mounts", "secret_env", "final_snapshot", "run_slots"),
        *("metadata", "preemptible", "egress", "destinations", "offline"),
    ]

    template = inputs.SelectField(required=False)
    snapshot_id = inputs.SelectField("Start from a snapshot", required=False)
    name = inputs.TextField(help_text="With one, it sleeps when it ends, and wakes with its files.")
    idle_timeout_s = inputs.TextField("Ends when idle for", help_text="15m, unless given.")
    max_lifetime_s = inputs.TextField("Maximum lifetime", help_text="24h, unless given.")
    env = inputs.EnvLinesField("Variables")
    public = inputs.SwitchField(
        help_text="Anyone with its address can reach its ports, and not only members."
    )
    tier = inputs.SelectField(required=False, choices=[("", "The template's")])
    volume_id = inputs.SelectField("Volume", required=False, help_text="It is mounted at /volume.")
    volume_mounts = MountLinesField()
    secret_env = inputs.EnvLinesField("Secrets", "They are stored encrypted, and never shown.")
    final_snapshot = inputs.SelectField(
        "Its files when it ends", required=False, choices=[("", "Keep them for three days"), *SAVE_OR_NOT]
    )
    run_slots = inputs.TextField("Runs at a time")
    metadata = inputs.EnvLinesField("Metadata")
    preemptible = inputs.SwitchField(help_text="It ends early when its node is drained.")
    egress = network_field()
    destinations = destinations_field()
    offline = inputs.SwitchField(help_text="It has no network, whatever its template allows.")

    def prepare(self) -> None:
        super().prepare()
        organization = self.organization
        # An organization's `base` is made when it is first used.
        names = sorted({(BASE, BASE), *template_choices(organization.pk)})
        self.set_choices("template", [("", f"The snapshot's, or else {BASE}"), *names])
        self.set_choices("snapshot_id", [("", "None"), *snapshot_choices(self.scope, organization.pk)])
        self.set_choices("tier", [("", "The template's"), *tier_choices()])
        volumes = Volume.objects.filter(organization=organization, state=Volume.State.AVAILABLE)
        visible = self.scope.restrict(volumes).select_related("project").order_by("name")
        self.set_choices(
            "volume_id", [("", "None"), *((each.pk, f"{each} in {each.project}") for each in visible)]
        )

    def body(self) -> dict[str, Any]:
        """Return the body without the switches that are off, which would override a sleeping name's own."""
        return with_egress(
            {name: value for name, value in super().body().items() if value is not False}, self
        )

    def create(self, **body: Any) -> Session:
        if "snapshot_id" in body:
            body["snapshot"] = find_to_start_from(self.scope, body.pop("snapshot_id"))
        project = self.find_project(body.pop("project"))
        is_continued = "name" in body and restarts.find_by_name(project, body["name"])
        if not ("snapshot" in body or is_continued):
            body.setdefault("template", BASE)
        return lifecycle.create(project, actor=self.scope.actor, **body)


class StopForm(forms.ConsoleForm):
    serializer_class = serializers.EndingInput
    final_snapshot = inputs.SelectField("Its files", choices=SAVE_OR_NOT, required=False)

    def prepare(self) -> None:
        self.initial = {
            "final_snapshot": "true" if self.instance.keeps_files or self.instance.final_snapshot else "false"
        }
