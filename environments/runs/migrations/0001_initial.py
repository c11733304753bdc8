import django.db.models.deletion
import django.utils.timezone
import django_fsm
from django.db import migrations, models

import kimo.core.scheduling.deadlines


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("projects", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Run",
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
                        related_name="+",
                        to="projects.project",
                    ),
                ),
                ("workplace_kind", models.CharField(max_length=32)),
                ("workplace_id", models.CharField(db_collation="C", max_length=32)),
                ("argv", models.JSONField()),
                ("cwd", models.TextField(blank=True, verbose_name="folder")),
                ("timeout_ms", models.BigIntegerField()),
                ("sealed_input", models.TextField(blank=True)),
                (
                    "state",
                    django_fsm.FSMField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("timed_out", "Timed Out"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="queued",
                        editable=False,
                        max_length=50,
                    ),
                ),
                ("detail", models.TextField(blank=True)),
                ("slot", models.PositiveSmallIntegerField(null=True)),
                ("boot", models.CharField(blank=True, max_length=32)),
                ("exit_code", models.IntegerField(null=True)),
                ("started_at", models.DateTimeField(null=True)),
                ("ended_at", models.DateTimeField(null=True)),
                ("unheard_since", models.DateTimeField(null=True)),
                ("due_at", models.DateTimeField(default=kimo.core.scheduling.deadlines.due_soon, null=True)),
                ("stdout_head", models.BinaryField(default=bytes)),
                ("stderr_head", models.BinaryField(default=bytes)),
                ("stdout_tail", models.BinaryField(default=bytes)),
                ("stderr_tail", models.BinaryField(default=bytes)),
                ("stdout_bytes", models.IntegerField(default=0)),
                ("stderr_bytes", models.IntegerField(default=0)),
                ("output_capped", models.BooleanField(default=False)),
            ],
            options={
                "indexes": [
                    models.Index(fields=["-created_at", "-id"], name="run_list"),
                    models.Index(fields=["organization", "-created_at", "-id"], name="run_by_org"),
                    models.Index(fields=["workplace_id", "-created_at", "-id"], name="run_by_workplace"),
                    models.Index(
                        condition=models.Q(("state__in", ("queued", "running"))),
                        fields=["workplace_id", "created_at"],
                        name="run_queue",
                    ),
                    models.Index(
                        condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="run_due"
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("state", "running")),
                        fields=("workplace_id", "slot"),
                        name="run_slot",
                    )
                ],
            },
        ),
    ]
