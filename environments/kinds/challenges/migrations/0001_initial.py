import django.db.models.deletion
import django.utils.timezone
import django_fsm
from django.db import migrations, models

import environments.workloads.addresses
import kimo.core.scheduling.deadlines


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("catalog", "0001_initial"),
        ("projects", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Seat",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "project",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="projects.project",
                    ),
                ),
                ("template_name", models.CharField(max_length=40)),
                ("team", models.CharField(db_collation="C", max_length=256)),
                ("name", models.CharField(max_length=100)),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("project", "team", "template_name"), name="seat_once"),
                    models.UniqueConstraint(fields=("project", "name"), name="seat_name"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Instance",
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
                (
                    "seat",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="instances",
                        to="challenges.seat",
                    ),
                ),
                ("sealed_flag", models.TextField()),
                ("flag_digest", models.CharField(db_collation="C", max_length=64, unique=True)),
                (
                    "state",
                    django_fsm.FSMField(
                        choices=[
                            ("Pending", "Pending"),
                            ("Creating", "Creating"),
                            ("Running", "Running"),
                            ("Unhealthy", "Unhealthy"),
                            ("Expiring", "Expiring"),
                            ("Expired", "Expired"),
                            ("Failed", "Failed"),
                            ("Deleted", "Deleted"),
                        ],
                        default="Pending",
                        editable=False,
                        max_length=50,
                    ),
                ),
                ("ttl_override", models.FloatField(null=True)),
                ("ends_by", models.DateTimeField(null=True)),
                ("started_at", models.DateTimeField(null=True)),
                ("expires_at", models.DateTimeField(null=True)),
                (
                    "host",
                    models.CharField(
                        db_collation="C",
                        default=environments.workloads.addresses.secret_host,
                        max_length=63,
                        unique=True,
                    ),
                ),
                ("node_address", models.TextField(blank=True)),
                ("public_ports", models.JSONField(default=dict)),
                ("restarting", models.BooleanField(default=False)),
                ("health_changed_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("crashing_since", models.DateTimeField(null=True)),
            ],
            options={
                "indexes": [
                    models.Index(fields=["-created_at", "-id"], name="instance_list"),
                    models.Index(fields=["organization", "-created_at", "-id"], name="instance_by_org"),
                    models.Index(fields=["project", "-created_at", "-id"], name="instance_by_project"),
                    models.Index(fields=["state", "-created_at", "-id"], name="instance_by_state"),
                    models.Index(
                        condition=models.Q(
                            ("state__in", ("Pending", "Creating", "Running", "Unhealthy", "Expiring"))
                        ),
                        fields=["state", "expires_at"],
                        name="instance_clock",
                    ),
                    models.Index(
                        condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="instance_due"
                    ),
                    models.Index(
                        condition=models.Q(
                            ("state__in", ("Pending", "Creating", "Running", "Unhealthy", "Expiring"))
                        ),
                        fields=["pod_ip"],
                        name="instance_address",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(
                            ("state__in", ("Pending", "Creating", "Running", "Unhealthy", "Expiring"))
                        ),
                        fields=("seat",),
                        name="one_live_instance",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="OldFlag",
            fields=[
                (
                    "flag_digest",
                    models.CharField(db_collation="C", max_length=64, primary_key=True, serialize=False),
                ),
                (
                    "seat",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="challenges.seat",
                    ),
                ),
            ],
        ),
    ]
