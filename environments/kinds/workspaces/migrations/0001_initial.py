import django.db.models.deletion
import django.db.models.functions.text
import django.utils.timezone
import django_fsm
from django.db import migrations, models

import kimo.core.scheduling.deadlines


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("catalog", "0001_initial"),
        ("projects", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Environment",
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
                ("name", models.CharField(max_length=100)),
                ("host", models.CharField(max_length=63)),
                ("public", models.BooleanField(default=False)),
                ("env", models.JSONField(default=dict)),
                ("agent_ttl_s", models.FloatField(default=900.0)),
                ("app_ttl_s", models.FloatField(default=900.0)),
                (
                    "state",
                    django_fsm.FSMField(
                        choices=[
                            ("starting", "Starting"),
                            ("active", "Active"),
                            ("suspended", "Suspended"),
                            ("failed", "Failed"),
                            ("deleted", "Deleted"),
                        ],
                        default="starting",
                        editable=False,
                        max_length=50,
                    ),
                ),
                (
                    "started_template",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="catalog.template"
                    ),
                ),
                ("recovering", models.BooleanField(default=False)),
                ("revision", models.PositiveIntegerField(default=0)),
                ("last_revision", models.PositiveIntegerField(default=1)),
                ("pruned_revision", models.PositiveIntegerField(default=1)),
            ],
            options={
                "indexes": [
                    models.Index(
                        condition=models.Q(("state", "deleted"), _negated=True),
                        fields=["-created_at", "-id"],
                        name="environment_list",
                    ),
                    models.Index(
                        condition=models.Q(("state", "deleted"), _negated=True),
                        fields=["organization", "-created_at", "-id"],
                        name="environment_by_org",
                    ),
                    models.Index(
                        condition=models.Q(("state", "deleted"), _negated=True),
                        fields=["project", "-created_at", "-id"],
                        name="environment_by_project",
                    ),
                    models.Index(fields=["state", "-created_at", "-id"], name="environment_by_state"),
                    models.Index(
                        condition=models.Q(("due_at__isnull", False)),
                        fields=["due_at"],
                        name="environment_due",
                    ),
                    models.Index(
                        condition=models.Q(("state", "active")), fields=["pod_ip"], name="environment_address"
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("state", "deleted"), _negated=True),
                        fields=("host",),
                        name="environment_host",
                    ),
                    models.UniqueConstraint(
                        models.F("project"),
                        django.db.models.functions.text.Upper("name"),
                        condition=models.Q(("state", "deleted"), _negated=True),
                        name="environment_name",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Publication",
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
                    "state",
                    django_fsm.FSMField(
                        choices=[("copying", "Copying"), ("done", "Done"), ("failed", "Failed")],
                        default="copying",
                        editable=False,
                        max_length=50,
                    ),
                ),
                (
                    "source",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="workspaces.environment",
                    ),
                ),
                ("source_revision", models.PositiveIntegerField()),
                (
                    "target",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="publications",
                        to="workspaces.environment",
                    ),
                ),
                ("revision", models.PositiveIntegerField()),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.AddField(
            model_name="environment",
            name="publication",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="workspaces.publication",
            ),
        ),
    ]
