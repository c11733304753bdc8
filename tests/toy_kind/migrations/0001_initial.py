import django.db.models.deletion
import django.utils.timezone
import django_fsm
from django.db import migrations, models

import kimo.core.scheduling.deadlines


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("catalog", "0002_keep_user_1000"),
        ("projects", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Kiosk",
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
                ("generation", models.PositiveIntegerField(default=1)),
                ("warm", models.BooleanField(default=False)),
                ("last_logs", models.TextField(blank=True)),
                ("due_at", models.DateTimeField(default=kimo.core.scheduling.deadlines.due_soon, null=True)),
                ("pod_ip", models.CharField(blank=True, max_length=45)),
                ("pod_ports", models.JSONField(default=dict)),
                (
                    "state",
                    django_fsm.FSMField(
                        choices=[("starting", "Starting"), ("open", "Open"), ("closed", "Closed")],
                        default="starting",
                        editable=False,
                        max_length=50,
                    ),
                ),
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
            ],
            options={
                "abstract": False,
            },
        ),
    ]
