"""The kinds of API object, and the verbs of each. `resources` builds their commands from these classes."""

from typing import NamedTuple

KINDS: dict[str, "ObjectKind"] = {}
SYNONYMS = {"sandbox": "sessions", "sandboxes": "sessions", "env": "environments", "envs": "environments"}


class Verb(NamedTuple):
    """One subcommand, `kimo <kind> <verb>`, and the request that it makes."""

    help: str
    fields: str = ""
    """The fields of the request body, each an option. A field in capitals can also be an argument."""
    route: str = "POST {object}:{verb}"
    target_kind: str = ""
    """The kind of the object that the verb acts on, if that is not the kind that lists the verb."""
    is_destructive: bool = False
    columns: str = ""
    """The columns to print, for a verb whose response is a list."""


class ObjectKind:
    """One collection of the API. Lists of names are strings with spaces between the names."""

    name: str
    prefix: str
    """The prefix of its ids. A kind without one can only be listed."""
    columns: str
    filters = ""
    verbs: dict[str, Verb] = {}
    transitional_states = ""
    """The states that a verb waits for an object to leave."""
    has_trace = True
    has_logs = False

    def __init_subclass__(cls, name: str, prefix: str = "") -> None:
        """Register an instance of the subclass in KINDS. The subclass's docstring is its help text."""
        cls.name, cls.prefix = name, prefix
        KINDS[name] = cls()

    @property
    def singular(self) -> str:
        return self.name.removesuffix("s")


def find_by_name(word: str) -> ObjectKind | None:
    """Return the kind that the word names, in the plural, in the singular or by a synonym, or None."""
    return KINDS.get(word) or KINDS.get(f"{word}s") or KINDS.get(SYNONYMS.get(word, ""))


def find_by_id(word: str) -> ObjectKind | None:
    """Return the kind whose ids look like the word, or None if the word is not an id."""
    prefix, _, label = word.partition("-")
    is_id = len(prefix) == 3 and len(label) == 20 and label.isalnum()
    return next((kind for kind in KINDS.values() if is_id and kind.prefix == prefix), None)


def create(help: str, fields: str) -> Verb:
    """Return a verb that POSTs `fields` to the kind's collection."""
    return Verb(help, fields, "POST {kind}")


def update(fields: str) -> Verb:
    """Return a verb that PATCHes `fields` of one object."""
    return Verb("Change it.", fields, "PATCH {object}")


def delete(help: str, route: str = "DELETE {object}") -> Verb:
    """Return a verb that removes an object, and so asks for confirmation on a terminal."""
    return Verb(help, route=route, is_destructive=True)


def sublist(help: str, columns: str) -> Verb:
    """Return a verb that prints the list at <object>/<verb> as a table."""
    return Verb(help, route="GET {object}/{verb}", columns=columns)


SNAPSHOT = Verb("Save a session's workspace.", "name ttl", "POST {object}:snapshot", target_kind="sessions")
TENANCY_VERBS = {
    "quota": Verb("Show its quota, and how much is in use.", route="GET {object}/quota"),
    "delete": Verb("Delete it and its data after a grace period.", "confirm", "DELETE {object}"),
    "undelete": Verb("Cancel its deletion."),
}


class EnvironmentsKind(ObjectKind, name="environments", prefix="env"):
    """Web apps that sleep when idle."""

    columns = "id name template status url reason"
    filters = "status project name owner"
    transitional_states = "starting"
    has_logs = True
    settings = (
        "name public owner shared_with host env secret_env env_file agent_ttl_s app_ttl_s "
        "snapshot_every_s snapshot_keep"
    )
    verbs = {
        "create": create("Make one, and start it.", f"TEMPLATE snapshot_id project {settings}"),
        "update": update(f"template {settings}"),
        "delete": delete("Remove it and its workspace, for good."),
        "wake": Verb("Start one that is suspended."),
        "suspend": Verb("Remove its pod, and keep its workspace."),
        "restart": Verb("Replace its pod."),
        "retry": Verb("Start one that has failed."),
        "publish": Verb("Copy its files to another environment, which keeps its own changes.", "TO replace"),
        "snapshot": Verb("Save its workspace.", "name ttl"),
        "restore": Verb("Save its workspace, and replace it with a snapshot's.", "SNAPSHOT_ID"),
        "updates": sublist(
            "List its deploys, rollbacks, publishes and restores.",
            "id cause state created_at conflict_count undo_snapshot_id reason",
        ),
    }


class LaunchLinksKind(ObjectKind, name="launch-links", prefix="lnk"):
    """Addresses that give each person an environment."""

    columns = "id template project url"
    filters = "project"
    has_trace = False
    verbs = {
        "create": create("Make one.", "TEMPLATE project agent_ttl_s app_ttl_s"),
        "delete": delete("Remove it. Its environments stay."),
    }


class InstancesKind(ObjectKind, name="instances", prefix="ins"):
    """Each team's copy of a CTF challenge."""

    columns = "id name phase expires_at endpoint reason"
    filters = "phase live project template team"
    transitional_states = "Pending Creating"
    has_logs = True
    verbs = {
        "create": create("Launch one, unless the team has one.", "TEMPLATE TEAM project ttl_override"),
        "delete": delete("End it now."),
        "extend": Verb("Set its whole lifetime, counted from its start.", "TTL", "PATCH {object}/extend"),
        "restart": Verb("Replace its pod and its files."),
        "check": Verb("Say whether a flag is a team's.", "TEMPLATE TEAM FLAG project", "POST flags:check"),
    }


class SessionsKind(ObjectKind, name="sessions", prefix="ses"):
    """Sandboxes for running code."""

    columns = "id name template state created_at cost state_reason"
    filters = "state live project template"
    transitional_states = "pending provisioning snapshotting stopping"
    has_logs = True
    verbs = {
        "create": create(
            "Start one, of the template `base` unless another is given.",
            "TEMPLATE name snapshot_id project tier volume_id volume_mounts "
            "env secret_env env_file idle_timeout_s "
            "max_lifetime_s preemptible final_snapshot restart_of metadata egress",
        ),
        "delete": delete("End it, and remove its workspace."),
        "pause": Verb("Freeze it. Its memory and files stay."),
        "resume": Verb("Resume a paused one."),
        "wake": Verb("Start a sleeping named session again."),
        "snapshot": SNAPSHOT,
        "keep-alive": Verb("Start its idle timeout again."),
        "set-egress": Verb("Replace what it may reach, within its template's egress.", "egress"),
        "terminate": Verb("End it, as staff.", "reason", is_destructive=True),
        "kill": Verb("End it for a violation of policy, as staff.", "reason", is_destructive=True),
    }


class TemplatesKind(ObjectKind, name="templates", prefix="tpl"):
    """What workloads run."""

    columns = "id name state digest spares created_at reason"
    filters = "state name"
    transitional_states = "building"
    has_logs = True
    verbs = {
        "create": create("Make a simple one. See also `apply`.", "NAME image command setup tier pool_size"),
        "delete": delete("The same as deprecate.", "POST {object}:deprecate"),
        "deprecate": delete("Retire a version. Its digest still works.", "POST {object}:deprecate"),
        "cancel": Verb("End its build."),
        "rebuild": Verb("Build the same definition afresh."),
        "findings": sublist("List vulnerabilities.", "advisory severity package version fixed_in summary"),
    }


class RunsKind(ObjectKind, name="runs", prefix="run"):
    """Commands, and their results."""

    columns = "id state exit_code created_at command"
    filters = "state project session environment instance"
    has_logs = True
    verbs = {
        "delete": Verb("Cancel it.", route="DELETE {object}"),
        "prune": Verb("Delete those that ended before a time.", "BEFORE project", "POST runs:prune"),
    }


class SnapshotsKind(ObjectKind, name="snapshots", prefix="snp"):
    """Saved workspaces, to start from or restore."""

    columns = "id name state trigger size_bytes created_at expires_at reason"
    filters = "state project name session_id environment_id trigger"
    transitional_states = "creating uploading deleting"
    verbs = {"create": SNAPSHOT, "update": update("name ttl"), "delete": delete("Remove it, for good.")}


class VolumesKind(ObjectKind, name="volumes", prefix="vol"):
    """Disks that outlast their sessions."""

    columns = "id name state size_gib session_id reason"
    filters = "state project name"
    transitional_states = "creating deleting"
    verbs = {
        "create": create("Make one.", "NAME size_gib project"),
        "delete": delete("Remove it and its data, for good."),
    }


class ProjectsKind(ObjectKind, name="projects", prefix="prj"):
    """Groups of workloads, with their limits."""

    columns = "id name enabled max_sessions spend_cap delete_at reason"
    filters = "enabled"
    limits = "quota max_instances_per_team max_sessions spend_cap closes_at"
    verbs = {
        "create": create("Make one.", f"NAME template {limits}"),
        "update": update(f"name {limits}"),
        "disable": Verb("Stop all of its workloads, as staff.", "reason", is_destructive=True),
        "enable": Verb("Let its workloads start again, as staff.", "reason"),
        **TENANCY_VERBS,
    }


class OrganizationsKind(ObjectKind, name="organizations", prefix="org"):
    """Tenants."""

    columns = "id name max_sessions spend_cap created_at"
    has_trace = False
    verbs = {
        "create": create("Make one, as staff.", "NAME quota max_sessions spend_cap"),
        "update": update("name quota max_sessions spend_cap"),
        **TENANCY_VERBS,
    }


class MembersKind(ObjectKind, name="members", prefix="mem"):
    """The people of an organization."""

    columns = "id email role organization"
    has_trace = False
    verbs = {
        "create": create("Add one.", "EMAIL role projects organization"),
        "update": update("role projects"),
        "delete": delete("Remove them, and revoke their keys."),
    }


class SignInRulesKind(ObjectKind, name="sign-in-rules", prefix="rul"):
    """Who becomes a member by single sign-on."""

    columns = "id group domain role organization"
    has_trace = False
    verbs = {
        "create": create("Make one, as staff.", "group domain role projects organization"),
        "delete": delete("Remove it, and the members whom only it admits."),
    }


class KeysKind(ObjectKind, name="keys", prefix="key"):
    """API keys."""

    columns = "id name hint role staff project only expires_at last_used_at revoked_at"
    filters = "project"
    has_trace = False
    verbs = {
        "create": create(
            "Make one, and show it this once.", "NAME project only member ttl organization staff"
        ),
        "delete": delete("Revoke it."),
    }


class WebhooksKind(ObjectKind, name="webhooks", prefix="whk"):
    """Addresses that are sent events."""

    columns = "id state url events"
    filters = "state project"
    verbs = {
        "create": create("Make one. Its secret is shown once.", "URL events project description"),
        "update": update("url events description"),
        "delete": delete("Remove it."),
        "disable": Verb("Stop sending it events."),
        "enable": Verb("Send it events again."),
        "ping": Verb("Send it a test."),
        "rotate": Verb("Give it a new secret.", "overlap_s"),
        "replay": Verb("Send again what it has missed.", "SINCE"),
        "deliveries": sublist("List what it has been sent.", "id type state created_at reason"),
    }


class EventsKind(ObjectKind, name="events", prefix="evt"):
    """What has happened."""

    columns = "id timestamp type"
    filters = "type subject project since audit"
    has_trace = False
    verbs = {"replay": Verb("Send it again.", "webhook")}


class UsageKind(ObjectKind, name="usage"):
    """What has been metered, and its cost."""

    columns = "organization project subject day meter quantity amount"
    filters = "subject project meter from to group_by"
    has_trace = False


class InvoicesKind(ObjectKind, name="invoices", prefix="inv"):
    """A bill for each month."""

    columns = "id number state period_start total currency"
    filters = "state organization"
    verbs = {
        "finalize": Verb("Close its period now, as staff.", "reason", is_destructive=True),
        "pay": Verb("Mark it paid, as staff.", "reason"),
        "void": Verb("Cancel it, as staff.", "reason", is_destructive=True),
        "write-off": Verb("Give up on a past-due one, as staff.", "reason", is_destructive=True),
    }


class NodesKind(ObjectKind, name="nodes", prefix="nod"):
    """The machines that pods run on."""

    columns = "id name state cpu memory_mib reason"
    filters = "state"
    transitional_states = "draining"
    verbs = {
        "cordon": Verb("Keep new pods off it."),
        "uncordon": Verb("Let new pods on it again."),
        "drain": Verb("Move or end what runs on it.", "deadline_s notice_s", is_destructive=True),
        "retire": Verb("Take it out of use.", is_destructive=True),
        "readmit": Verb("Use a retired node again."),
    }


class PodsKind(ObjectKind, name="pods"):
    """The pods that the runtime has now."""

    columns = "owner kind phase ready restarts node age_s reason"
    filters = "project owner helpers"
    has_trace = False
