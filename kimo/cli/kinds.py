"""The kinds of object, and what can be done with each. `resources` makes their commands from this."""

from typing import NamedTuple


class Verb(NamedTuple):
    help: str
    fields: str = ""
    """Those of its body, each an option. One in capitals can be an argument too."""
    route: str = "POST {object}:{verb}"
    of: str = ""
    """The kind of its object, where that is another."""
    destroys: bool = False
    columns: str = ""
    """For one that answers with a list."""


class Kind(NamedTuple):
    name: str
    prefix: str
    """Of its ids. Without one, it can only be listed."""
    help: str
    columns: str
    filters: str = ""
    verbs: dict[str, Verb] = {}
    transitional_states: str = ""
    """The states that are waited out."""
    has_trace: bool = True
    has_logs: bool = False

    @property
    def singular(self) -> str:
        return self.name.removesuffix("s")


def create(help: str, fields: str) -> Verb:
    return Verb(help, fields, "POST {kind}")


def update(fields: str) -> Verb:
    return Verb("Change it.", fields, "PATCH {object}")


def delete(help: str, route: str = "DELETE {object}") -> Verb:
    return Verb(help, route=route, destroys=True)


ENVIRONMENT = "name public host env secret_env env_file agent_ttl_s app_ttl_s snapshot_every_s snapshot_keep"
PROJECT = "max_instances_per_team max_sessions spend_cap closes_at"
SNAPSHOT = Verb("Save a session's workspace.", "name ttl", "POST {object}:snapshot", of="sessions")

_KINDS = [
    Kind(
        "environments",
        "env",
        "Web apps that sleep when idle.",
        "id name template status url reason",
        "status project name",
        {
            "create": create("Make one, and start it.", f"TEMPLATE snapshot_id project {ENVIRONMENT}"),
            "update": update(f"template {ENVIRONMENT}"),
            "delete": delete("Remove it and its workspace, for good."),
            "wake": Verb("Start one that is suspended."),
            "suspend": Verb("Remove its pod, and keep its workspace."),
            "restart": Verb("Replace its pod."),
            "retry": Verb("Start one that has failed."),
            "publish": Verb("Deliver its files to a sibling, which keeps its own.", "TO replace"),
            "snapshot": Verb("Save its workspace.", "name ttl"),
            "restore": Verb(
                "Replace its workspace with a snapshot's. The present one is saved.", "SNAPSHOT_ID"
            ),
            "updates": Verb(
                "List its deploys, rollbacks, publishes and restores.",
                route="GET {object}/updates",
                columns="id cause state created_at conflict_count undo_snapshot_id reason",
            ),
        },
        transitional_states="starting",
        has_logs=True,
    ),
    Kind(
        "instances",
        "ins",
        "Each team's copy of a CTF challenge.",
        "id name phase expires_at endpoint reason",
        "phase live project template team",
        {
            "create": create("Launch one, unless the team has one.", "TEMPLATE TEAM project ttl_override"),
            "delete": delete("End it now."),
            "extend": Verb("Set its whole lifetime, counted from its start.", "TTL", "PATCH {object}/extend"),
            "restart": Verb("Replace its pod and its files."),
            "check": Verb(
                "Say whether a flag is a team's.", "TEMPLATE TEAM FLAG project", "POST flags:check"
            ),
        },
        transitional_states="Pending Creating",
        has_logs=True,
    ),
    Kind(
        "sessions",
        "ses",
        "Sandboxes for running code.",
        "id name template state created_at cost state_reason",
        "state live project template",
        {
            "create": create(
                "Start one, of the template `base` unless another is given.",
                "TEMPLATE name snapshot_id project tier volume_id env secret_env env_file idle_timeout_s "
                "max_lifetime_s preemptible final_snapshot restart_of metadata",
            ),
            "delete": delete("End it. Its workspace goes."),
            "pause": Verb("Freeze it. Its memory and files stay."),
            "resume": Verb("Let a paused one go on."),
            "wake": Verb("Start the next session of a name that sleeps."),
            "snapshot": SNAPSHOT,
            "keep-alive": Verb("Start its idle timeout again."),
            "terminate": Verb("End it, as staff.", "reason", destroys=True),
            "kill": Verb("End it for a violation of policy, as staff.", "reason", destroys=True),
        },
        transitional_states="pending provisioning snapshotting stopping",
        has_logs=True,
    ),
    Kind(
        "templates",
        "tpl",
        "What workloads run.",
        "id name state digest spares created_at reason",
        "state name",
        {
            "create": create(
                "Make a simple one. `apply` takes any.", "NAME image command setup tier pool_size"
            ),
            "delete": delete("The same as deprecate.", "POST {object}:deprecate"),
            "deprecate": delete("Retire a version. Its digest still works.", "POST {object}:deprecate"),
            "cancel": Verb("End its build."),
            "rebuild": Verb("Build the same definition afresh."),
            "findings": Verb(
                "List what its scan has found.",
                route="GET {object}/findings",
                columns="advisory severity package version fixed_in summary",
            ),
        },
        transitional_states="building",
        has_logs=True,
    ),
    Kind(
        "runs",
        "run",
        "Commands, and their results.",
        "id state exit_code created_at command",
        "state project session environment",
        {"delete": Verb("Cancel it.", route="DELETE {object}")},
        has_logs=True,
    ),
    Kind(
        "snapshots",
        "snp",
        "Saved workspaces, to start from or restore.",
        "id name state trigger size_bytes created_at expires_at reason",
        "state project name session_id environment_id trigger",
        {"create": SNAPSHOT, "update": update("name ttl"), "delete": delete("Remove it, for good.")},
        transitional_states="creating uploading deleting",
    ),
    Kind(
        "volumes",
        "vol",
        "Disks that outlast their sessions.",
        "id name state size_gib session_id reason",
        "state project name",
        {
            "create": create("Make one.", "NAME size_gib project"),
            "delete": delete("Remove it and its data, for good."),
        },
        transitional_states="creating deleting",
    ),
    Kind(
        "projects",
        "prj",
        "Groups of workloads, with their limits.",
        "id name enabled max_sessions spend_cap reason",
        "enabled",
        {
            "create": create("Make one.", f"NAME template {PROJECT}"),
            "update": update(f"name {PROJECT}"),
            "disable": Verb("Stop all of its workloads, as staff.", "reason", destroys=True),
            "enable": Verb("Let them start again, as staff.", "reason"),
        },
    ),
    Kind(
        "organizations",
        "org",
        "Tenants.",
        "id name max_sessions spend_cap created_at",
        verbs={
            "create": create("Make one, as staff.", "NAME max_sessions spend_cap"),
            "update": update("name max_sessions spend_cap"),
        },
        has_trace=False,
    ),
    Kind(
        "members",
        "mem",
        "The people of an organization.",
        "id email role organization",
        verbs={
            "create": create("Add one.", "EMAIL role organization"),
            "update": update("role"),
            "delete": delete("Remove them, and revoke their keys."),
        },
        has_trace=False,
    ),
    Kind(
        "keys",
        "key",
        "API keys.",
        "id name hint role staff project only revoked_at",
        "project",
        {
            "create": create(
                "Make one. Its secret is shown this once.", "NAME project only member organization staff"
            ),
            "delete": delete("Revoke it."),
        },
        has_trace=False,
    ),
    Kind(
        "webhooks",
        "whk",
        "Addresses that are sent events.",
        "id state url events",
        "state project",
        {
            "create": create("Make one. Its secret is shown this once.", "URL events project description"),
            "update": update("url events description"),
            "delete": delete("Remove it."),
            "disable": Verb("Send it nothing."),
            "enable": Verb("Send it events again."),
            "ping": Verb("Send it a test."),
            "rotate": Verb("Give it a new secret.", "overlap_s"),
            "replay": Verb("Send again what it has missed.", "SINCE"),
            "deliveries": Verb(
                "List what it has been sent.",
                route="GET {object}/deliveries",
                columns="id type state created_at reason",
            ),
        },
    ),
    Kind(
        "events",
        "evt",
        "What has happened.",
        "id timestamp type",
        "type subject project since",
        {"replay": Verb("Send it again.", "webhook")},
        has_trace=False,
    ),
    Kind(
        "usage",
        "",
        "What has been metered, and its cost.",
        "organization project subject day meter quantity amount",
        "subject project meter from to group_by",
    ),
    Kind(
        "invoices",
        "inv",
        "A bill for each month.",
        "id number state period_start total currency",
        "state organization",
        {
            "finalize": Verb("Close its period now, as staff.", "reason", destroys=True),
            "pay": Verb("Mark it paid, as staff.", "reason"),
            "void": Verb("Cancel it, as staff.", "reason", destroys=True),
        },
    ),
    Kind(
        "nodes",
        "nod",
        "The machines that pods run on.",
        "id name state cpu memory_mib reason",
        "state",
        {
            "cordon": Verb("Keep new pods off it."),
            "uncordon": Verb("Let them on again."),
            "drain": Verb("Move or end what runs on it.", "deadline_s notice_s", destroys=True),
            "retire": Verb("Take it out of use.", destroys=True),
        },
        transitional_states="draining",
    ),
    Kind(
        "pods",
        "",
        "What the runtime has now.",
        "owner kind phase ready restarts node age_s reason",
        "project owner helpers",
    ),
]
KINDS = {kind.name: kind for kind in _KINDS}
SYNONYMS = {"sandbox": "sessions", "sandboxes": "sessions", "env": "environments", "envs": "environments"}


def named(word: str) -> Kind | None:
    return KINDS.get(word) or KINDS.get(f"{word}s") or KINDS.get(SYNONYMS.get(word, ""))


def of_id(word: str) -> Kind | None:
    prefix, _, label = word.partition("-")
    is_id = len(prefix) == 3 and len(label) == 20 and label.isalnum()
    return next((kind for kind in _KINDS if is_id and kind.prefix == prefix), None)
