import django.db.models.deletion
import django.db.models.functions.text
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
            name="Volume",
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
                        related_name="volumes",
                        to="projects.project",
                    ),
                ),
                ("name", models.CharField(max_length=100)),
                ("size_gib", models.PositiveIntegerField(verbose_name="size (GiB)")),
                (
                    "state",
                    django_fsm.FSMField(
                        choices=[
                            ("creating", "Creating"),
                            ("available", "Available"),
                            ("attached", "Attached"),
                            ("deleting", "Deleting"),
                            ("deleted", "Deleted"),
                            ("error", "Error"),
                        ],
                        default="creating",
                        editable=False,
                        max_length=50,
                    ),
                ),
                ("session_id", models.CharField(blank=True, max_length=32, verbose_name="session")),
                ("due_at", models.DateTimeField(default=kimo.core.scheduling.deadlines.due_soon, null=True)),
            ],
            options={
                "indexes": [
                    models.Index(fields=["organization", "-created_at", "-id"], name="volume_by_org"),
                    models.Index(
                        condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="volume_due"
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        models.F("project"),
                        django.db.models.functions.text.Upper("name"),
                        condition=models.Q(("state__in", ("deleted", "error")), _negated=True),
                        name="volume_name",
                    )
                ],
            },
        ),
    ]
