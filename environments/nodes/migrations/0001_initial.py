import django.utils.timezone
import django_fsm
from django.db import migrations, models

import kimo.core.scheduling.deadlines


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Node",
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
                ("name", models.TextField(db_index=True)),
                (
                    "state",
                    django_fsm.FSMField(
                        choices=[
                            ("provisioning", "Provisioning"),
                            ("ready", "Ready"),
                            ("cordoned", "Cordoned"),
                            ("draining", "Draining"),
                            ("unhealthy", "Unhealthy"),
                            ("maintenance", "Maintenance"),
                            ("retired", "Retired"),
                        ],
                        default="provisioning",
                        editable=False,
                        max_length=50,
                    ),
                ),
                ("due_at", models.DateTimeField(default=kimo.core.scheduling.deadlines.due_soon, null=True)),
                ("uid", models.TextField()),
                ("cpu", models.FloatField(verbose_name="CPU")),
                ("memory_mib", models.BigIntegerField(verbose_name="memory (MiB)")),
                ("problem", models.TextField(blank=True)),
                ("problem_since", models.DateTimeField(null=True)),
                ("meter_heard_at", models.DateTimeField(null=True)),
                ("meter_is_silent", models.BooleanField(default=False)),
                ("closed", models.BooleanField(default=False)),
                ("is_applied", models.BooleanField(default=True)),
                ("notice_until", models.DateTimeField(null=True)),
                ("deadline", models.DateTimeField(null=True)),
            ],
            options={
                "indexes": [
                    models.Index(
                        condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="node_due"
                    )
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("state", "retired"), _negated=True),
                        fields=("name",),
                        name="node_name",
                    )
                ],
            },
        ),
    ]
