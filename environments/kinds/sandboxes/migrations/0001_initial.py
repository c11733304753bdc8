import django.db.models.deletion
import django.db.models.functions.comparison
import django.utils.timezone
import django_fsm
from django.db import migrations, models

import kimo.core.scheduling.deadlines


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("catalog", "0001_initial"),
        ("projects", "0001_initial"),
        ("volumes", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Session",
            fields=[
                (
                    "id",
                    models.CharField(
                        db_collation="C", editable=False, max_length=32, primary_key=True, serialize=False
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                ("reason", models.TextField(blank=True, editable=False)),
                ("changed_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                (
                    "organization",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="projects.organization",
                    ),
                ),
                (
                    "project",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="%(class)ss",
                        to="projects.project",
                    ),
                ),
                (
                    "template",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="catalog.template"
                    ),
                ),
                ("generation", models.PositiveIntegerField(default=1)),
                ("warm", models.BooleanField(default=False)),
                ("last_logs", models.TextField(blank=True)),
                ("due_at", models.DateTimeField(default=kimo.core.scheduling.deadlines.due_soon, null=True)),
                ("pod_ip", models.CharField(blank=True, max_length=45)),
                ("pod_ports", models.JSONField(default=dict)),
                ("sealed_secret_env", models.TextField(blank=True)),
                ("guest_contact", models.JSONField(null=True)),
                ("guest_wanted_since", models.DateTimeField(null=True)),
                ("guest_problem", models.TextField(blank=True)),
                ("tier", models.PositiveSmallIntegerField()),
                (
                    "volume",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="volumes.volume",
                    ),
                ),
                ("env", models.JSONField(default=dict)),
                ("metadata", models.JSONField(default=dict)),
                ("idle_timeout_s", models.FloatField(default=900.0)),
                ("max_lifetime_s", models.FloatField(default=86400.0)),
                ("preemptible", models.BooleanField(default=False)),
                ("public", models.BooleanField(default=False)),
                ("offline", models.BooleanField(default=False)),
                ("run_slots", models.PositiveSmallIntegerField(default=4)),
                ("restart_of", models.CharField(blank=True, max_length=32)),
                ("snapshot_id", models.CharField(blank=True, max_length=32)),
                ("final_snapshot", models.BooleanField(default=False)),
                (
                    "state",
                    django_fsm.FSMField(
                        choices=[
                            ("pending", "Pending"),
                            ("provisioning", "Provisioning"),
                            ("running", "Running"),
                            ("paused", "Paused"),
                            ("snapshotting", "Snapshotting"),
                            ("stopping", "Stopping"),
                            ("stopped", "Stopped"),
                            ("failed", "Failed"),
                            ("expired", "Expired"),
                        ],
                        default="pending",
                        editable=False,
                        max_length=50,
                    ),
                ),
                (
                    "state_reason",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("client_delete", "Client Delete"),
                            ("idle_timeout", "Idle Timeout"),
                            ("max_lifetime", "Max Lifetime"),
                            ("host_failure", "Host Failure"),
                            ("host_maintenance", "Host Maintenance"),
                            ("oom", "Oom"),
                            ("guest_panic", "Guest Panic"),
                            ("policy_violation", "Policy Violation"),
                            ("spend_cap", "Spend Cap"),
                            ("quota_exceeded", "Quota Exceeded"),
                            ("provision_timeout", "Provision Timeout"),
                            ("capacity_unavailable", "Capacity Unavailable"),
                            ("operator_terminated", "Operator Terminated"),
                        ],
                        max_length=32,
                    ),
                ),
                ("started_at", models.DateTimeField(null=True)),
                ("ended_at", models.DateTimeField(null=True)),
                ("idle_at", models.DateTimeField(null=True)),
                ("expires_at", models.DateTimeField(null=True)),
                ("evict_at", models.DateTimeField(null=True)),
                ("turn", models.PositiveIntegerField(default=0)),
                ("applied_turn", models.IntegerField(default=0)),
                ("thawed_turn", models.PositiveIntegerField(default=0)),
                ("troubled_since", models.DateTimeField(null=True)),
                ("node", models.TextField(blank=True)),
                ("last_snapshot_id", models.CharField(blank=True, max_length=32)),
                ("final_snapshot_id", models.CharField(blank=True, max_length=32)),
                ("pending_end", models.JSONField(null=True)),
            ],
            options={
                "indexes": [
                    models.Index(fields=["-created_at", "-id"], name="session_list"),
                    models.Index(fields=["organization", "-created_at", "-id"], name="session_by_org"),
                    models.Index(fields=["project", "-created_at", "-id"], name="session_by_project"),
                    models.Index(fields=["state", "-created_at", "-id"], name="session_by_state"),
                    models.Index(
                        django.db.models.functions.comparison.Least("idle_at", "expires_at", "evict_at"),
                        condition=models.Q(("state__in", ("running", "paused", "snapshotting"))),
                        name="session_clock",
                    ),
                    models.Index(
                        condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="session_due"
                    ),
                    models.Index(
                        condition=models.Q(("state__in", ("running", "paused", "snapshotting"))),
                        fields=["pod_ip"],
                        name="session_address",
                    ),
                    models.Index(
                        condition=models.Q(("volume__isnull", False)),
                        fields=["volume"],
                        name="session_by_volume",
                    ),
                ],
            },
        ),
    ]
