"""The console's forms for environments."""

from typing import Any

from environments.catalog.forms import UploadFields
from environments.kinds.workspaces import lifecycle, serializers
from environments.kinds.workspaces.models import Environment
from environments.snapshots.admin import find_to_start_from, snapshot_choices
from environments.workloads.admin import WorkloadCreation, template_choices
from kimo.console import forms, inputs
from kimo.core.crypto import SecretUnreadable
from kimo.core.errors import Invalid
from projects import people
from projects.access import Grant, MinRole
from projects.models import Member

EVERYONE = "*"
SECRETS_HELP = "They are stored encrypted, and never shown."
PUBLIC_HELP = "Whoever knows its address can open it. Otherwise only members can."
REPLACE_HELP = "Also remove or overwrite the files that it has made or changed itself."


def member_choices(organization_id: str, project_id: str = "") -> list[tuple[str, str]]:
    """Return the names of the organization's members, or of those who have access to one project."""
    members = (
        Member.objects.filter(organization=organization_id).select_related("user").order_by("user__username")
    )
    return [
        (str(each), str(each))
        for each in members
        if not project_id or Grant.for_member(each).includes(project_id)
    ]


class EnvironmentFields(forms.ConsoleForm):
    """The fields that both making and editing an environment have."""

    name = inputs.TextField()
    public = inputs.SwitchField(help_text=PUBLIC_HELP)
    app_ttl_s = inputs.TextField("Sleeps after", help_text="With no visit for this long: 15m, 2h.")
    env = inputs.EnvLinesField("Variables")
    secret_env = inputs.EnvLinesField("Secrets", SECRETS_HELP)
    host = inputs.TextField(help_text="The first part of its address.")
    agent_ttl_s = inputs.TextField(
        "Stays awake for",
        help_text="After a run, a terminal or a file transfer. It sleeps when both have run out.",
    )
    snapshot_every_s = inputs.TextField("Snapshot every", help_text="Such as 6h. Empty means never.")
    snapshot_keep = inputs.TextField("Scheduled snapshots to keep")


class NewEnvironment(WorkloadCreation, EnvironmentFields):
    serializer_class = serializers.EnvironmentInput
    field_order = ["project", "template", "snapshot_id", "name", "owner"]
    advanced = ["host", "agent_ttl_s", "snapshot_every_s", "snapshot_keep"]

    template = inputs.SelectField(required=False)
    snapshot_id = inputs.SelectField("Start from a snapshot", required=False)
    owner = inputs.SelectField("For", required=False, help_text="Other members cannot see a personal one.")

    def prepare(self) -> None:
        super().prepare()
        self.set_choices("snapshot_id", [("", "None"), *snapshot_choices(self.scope, self.organization.pk)])
        self.set_owner_choices(
            ("", "The whole project, unless its snapshot is personal"),
            (EVERYONE, "The whole project, in any case"),
        )

    def set_owner_choices(self, *shared: tuple[str, str]) -> None:
        organization_id = self.organization.pk
        me = [(people.SELF, "Only me")] if organization_id in self.scope.organization_ids else []
        others = member_choices(organization_id) if self.scope.has_role(MinRole.OWNER) else []
        self.set_choices("owner", [*shared, *me, *others])

    def create(self, **body: Any) -> Environment:
        if "app_ttl_s" in body:
            body.setdefault("agent_ttl_s", body["app_ttl_s"])  # It sleeps only when both have run out.
        project = self.find_project(body.pop("project"))
        if "snapshot_id" in body:
            body["snapshot"] = find_to_start_from(self.scope, body.pop("snapshot_id"))
        elif "template" not in body:
            raise Invalid.field("template", "Choose a template, or a snapshot to start from.")
        if "snapshot" in body and "owner" not in body:  # A copy of a personal one is personal too.
            body["people"] = people.choose_for_copy(self.scope, project, body["snapshot"].source_id, ())
        else:
            owner = body.pop("owner", EVERYONE)
            body["people"] = people.choose_for_new(
                self.scope, project, None if owner == EVERYONE else owner, ()
            )
        return lifecycle.create(project, actor=self.scope.actor, **body)


class UploadedEnvironment(UploadFields, NewEnvironment):
    about = (
        "Kimo makes a template of the archive, builds it if it needs that, and starts an environment of it."
    )
    submit_label = "Deploy"
    field_order = ["project", "archive", "name", "owner"]
    advanced = [*UploadFields.advanced, *NewEnvironment.advanced]
    template = snapshot_id = None  # type: ignore[assignment]

    def prepare(self) -> None:
        forms.CreateInProjectForm.prepare(self)
        self.set_owner_choices(("", "The whole project"))


class EnvironmentSettingsForm(forms.SettingsForm, EnvironmentFields):
    serializer_class = serializers.EnvironmentUpdate
    field_order = ["name", "public", "template"]
    advanced = ["remove_secrets", *NewEnvironment.advanced]

    template = inputs.SelectField(required=False, help_text='From its next start. "Deploy" changes it now.')
    secret_env = inputs.EnvLinesField("Secrets to add or change", SECRETS_HELP)
    remove_secrets = inputs.CheckboxesField("Secrets to remove")

    def prepare(self) -> None:
        environment = self.instance
        newest = [
            (name, f"{name}, newest version") for name, _ in template_choices(environment.organization_id)
        ]
        self.set_choices("template", [("", f"{environment.template}, as now"), *newest])
        self.initial = {"template": "", "secret_env": "", "env": environment.env}
        if names := sorted(self._read_secrets()):
            self.set_choices("remove_secrets", zip(names, names, strict=True))
        else:
            del self.fields["remove_secrets"]

    def body(self) -> dict[str, Any]:
        """Return the changes. The API replaces all variables or secrets, so those that stay are added."""
        body = super().body()
        if "env" in body:
            shown = self.fields["env"].clean(self.data.get(self["env"].html_initial_name, ""))
            typed = {name: value for name, value in body["env"].items() if shown.get(name) != value}
            dropped = shown.keys() - body["env"].keys()
            body["env"] = {
                name: value for name, value in self.instance.env.items() if name not in dropped
            } | typed
        removed = body.pop("remove_secrets", ())
        if removed or "secret_env" in body:
            kept = {name: value for name, value in self._read_secrets().items() if name not in removed}
            body["secret_env"] = kept | body.get("secret_env", {})
        return body

    def _read_secrets(self) -> dict[str, str]:
        """Return the environment's secrets, or none if they cannot be decrypted."""
        try:
            return self.instance.secret_env or {}
        except SecretUnreadable:
            return {}


class DeployForm(UploadFields):
    serializer_class = serializers.DeployInput
    field_order = ["archive", "template"]
    advanced = [*UploadFields.advanced, "env", "secret_env"]
    is_archive_required = False

    template = inputs.SelectField("Or a template", required=False)
    replace = inputs.SwitchField(help_text=REPLACE_HELP)
    env = inputs.EnvLinesField("Variables to add")
    secret_env = inputs.EnvLinesField("Secrets to add", SECRETS_HELP)

    def prepare(self) -> None:
        environment = self.instance
        self.set_choices("template", [("", "Choose one"), *template_choices(environment.organization_id)])
        self.upload_to(environment.organization_id)


class ReplaceForm(forms.ConsoleForm):
    serializer_class = serializers.ReplaceInput
    replace = inputs.SwitchField(help_text=REPLACE_HELP)


class SharingForm(forms.ConsoleForm):
    serializer_class = serializers.SharingInput
    shared_with = inputs.CheckboxesField("Members")

    def prepare(self) -> None:
        environment = self.instance
        names = environment.ownership.shared_names if environment.ownership else []
        if self.scope.has_role(MinRole.PROJECT_MEMBER, environment.organization_id):
            choices = member_choices(environment.organization_id, environment.project_id)
            self.set_choices(
                "shared_with", [each for each in choices if each[0] != str(environment.ownership)]
            )
            self.initial = {"shared_with": names}
        else:  # The role `user` may not learn who else there is.
            self.fields["shared_with"] = inputs.TextareaField(
                "Members", help_text="One email address on each line."
            )
            self.initial = {"shared_with": "\n".join(names)}

    def body(self) -> dict[str, Any]:
        return self.cleaned_data


class OwnerForm(forms.ConsoleForm):
    serializer_class = serializers.OwnerInput
    owner = inputs.SelectField(required=False)

    def prepare(self) -> None:
        choices = member_choices(self.instance.organization_id, self.instance.project_id)
        self.initial = {"owner": (present := str(self.instance.ownership or ""))}
        # An owner who has left is listed too, or a save would open the environment to the whole project.
        self.set_choices(
            "owner",
            dict(
                [
                    ("", "Nobody: the whole project has access"),
                    *choices,
                    *([(present, present)] if present else []),
                ]
            ).items(),
        )


class PublishForm(ReplaceForm):
    serializer_class = serializers.PublishInput
    field_order = ["to"]
    to = inputs.SelectField()

    def prepare(self) -> None:
        source = self.instance
        siblings = Environment.objects.filter(project=source.project_id, state__in=Environment.live_states)
        names = list(
            self.scope.restrict(siblings.exclude(pk=source.pk)).order_by("name").values_list("name", "name")
        )
        self.set_choices(
            "to", [("", "Choose one" if names else "Its project has no other environment"), *names]
        )


class RestoreForm(forms.ConsoleForm):
    serializer_class = serializers.RestoreInput
    snapshot_id = inputs.SelectField("Snapshot")

    def prepare(self) -> None:
        organization_id = self.instance.organization_id
        own = snapshot_choices(self.scope, organization_id, source_id=self.instance.pk)
        others = [each for each in snapshot_choices(self.scope, organization_id) if each not in own]
        groups = [group for group in (("Its own", own), ("Of other workloads", others)) if group[1]]
        self.set_choices("snapshot_id", [("", "Choose one" if groups else "There is none yet"), *groups])
