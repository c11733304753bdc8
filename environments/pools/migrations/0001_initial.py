import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import kimo.core.scheduling.deadlines


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("catalog", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Pool",
            fields=[
                (
                    "id",
                    models.CharField(
                        db_collation="C", editable=False, max_length=32, primary_key=True, serialize=False
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                (
                    "template",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="pool",
                        to="catalog.template",
                    ),
                ),
                ("kind", models.CharField(max_length=32)),
                ("size", models.PositiveIntegerField()),
                ("failures", models.PositiveIntegerField(default=0)),
                ("problem", models.TextField(blank=True)),
                ("resting_until", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Spare",
            fields=[
                (
                    "id",
                    models.CharField(
                        db_collation="C", editable=False, max_length=32, primary_key=True, serialize=False
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                ("sealed_secret_env", models.TextField(blank=True)),
                (
                    "pool",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="spares", to="pools.pool"
                    ),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[("warming", "Warming"), ("ready", "Ready"), ("dropped", "Dropped")],
                        default="warming",
                        max_length=16,
                    ),
                ),
                ("public_ports", models.JSONField(default=dict)),
                ("is_seeded", models.BooleanField(default=False)),
                ("is_wiped", models.BooleanField(default=False)),
                ("run", models.TextField(blank=True)),
                ("guest_contact", models.JSONField(null=True)),
                ("ready_at", models.DateTimeField(null=True)),
                (
                    "due_at",
                    models.DateTimeField(
                        db_index=True, default=kimo.core.scheduling.deadlines.due_soon, null=True
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
    ]
