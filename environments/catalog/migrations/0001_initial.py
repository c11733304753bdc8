import django.db.models.deletion
import django.utils.timezone
import django_fsm
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("projects", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Template",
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
                ("due_at", models.DateTimeField(null=True)),
                ("lease", models.PositiveIntegerField(default=0)),
                ("leased_until", models.DateTimeField(null=True)),
                (
                    "organization",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="templates",
                        to="projects.organization",
                    ),
                ),
                ("name", models.CharField(max_length=40)),
                (
                    "state",
                    django_fsm.FSMField(
                        choices=[
                            ("building", "Building"),
                            ("ready", "Ready"),
                            ("failed", "Failed"),
                            ("deprecated", "Deprecated"),
                        ],
                        default="building",
                        editable=False,
                        max_length=50,
                    ),
                ),
                ("digest", models.CharField(max_length=71)),
                ("definition_digest", models.CharField(default="", max_length=71)),
                ("stored_definition", models.JSONField()),
                ("sealed_registry_auth", models.TextField(blank=True)),
                ("by_staff", models.BooleanField(default=False)),
                ("is_outdated", models.BooleanField(default=False)),
                ("stored_steps", models.JSONField(default=list)),
                ("stored_images", models.JSONField(default=list)),
                ("starting_snapshot_id", models.CharField(blank=True, max_length=32)),
                ("progress", models.JSONField(default=dict)),
                ("log_bytes", models.IntegerField(default=0)),
            ],
            options={
                "indexes": [
                    models.Index(fields=["organization", "name", "digest"], name="template_version"),
                    models.Index(fields=["organization", "-created_at", "-id"], name="template_list"),
                    models.Index(
                        condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="template_due"
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("is_outdated", False), ("state", "ready")),
                        fields=("organization", "name"),
                        name="one_ready",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Context",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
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
                ("digest", models.CharField(max_length=71)),
                ("size_bytes", models.BigIntegerField()),
                ("is_stored", models.BooleanField(default=False)),
                ("touched_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "indexes": [models.Index(fields=["organization", "digest"], name="context_by_digest")],
            },
        ),
        migrations.CreateModel(
            name="LogPiece",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "template",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="log_pieces",
                        to="catalog.template",
                    ),
                ),
                ("data", models.BinaryField()),
            ],
        ),
        migrations.CreateModel(
            name="Finding",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "template",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="findings",
                        to="catalog.template",
                    ),
                ),
                ("image", models.TextField()),
                ("ecosystem", models.TextField()),
                ("package", models.TextField()),
                ("version", models.TextField()),
                ("advisory", models.TextField()),
                (
                    "severity",
                    models.CharField(
                        choices=[
                            ("critical", "Critical"),
                            ("high", "High"),
                            ("medium", "Medium"),
                            ("low", "Low"),
                            ("unknown", "Unknown"),
                        ],
                        max_length=8,
                    ),
                ),
                ("fixed_in", models.TextField(blank=True)),
                ("summary", models.TextField(blank=True)),
                ("blocks", models.BooleanField()),
            ],
        ),
    ]
