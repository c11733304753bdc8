import django.db.models.deletion
import django.utils.timezone
import django_fsm
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("catalog", "0001_initial"),
        ("projects", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Snapshot",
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
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="projects.project",
                    ),
                ),
                (
                    "template",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="catalog.template"
                    ),
                ),
                ("tier", models.PositiveSmallIntegerField()),
                ("name", models.CharField(blank=True, max_length=100)),
                ("source_id", models.CharField(db_collation="C", max_length=32)),
                ("parent_id", models.CharField(blank=True, db_collation="C", max_length=32)),
                ("expires_at", models.DateTimeField(null=True)),
                (
                    "state",
                    django_fsm.FSMField(
                        choices=[
                            ("creating", "Creating"),
                            ("uploading", "Uploading"),
                            ("ready", "Ready"),
                            ("error", "Error"),
                            ("deleting", "Deleting"),
                            ("deleted", "Deleted"),
                        ],
                        default="creating",
                        editable=False,
                        max_length=50,
                    ),
                ),
                ("format", models.PositiveSmallIntegerField(default=1)),
                ("size_bytes", models.BigIntegerField(null=True)),
                ("entries", models.IntegerField(null=True)),
                ("frozen_ms", models.IntegerField(null=True)),
                ("stored_bytes", models.BigIntegerField(default=0)),
                ("spooled", models.JSONField(null=True)),
                ("troubled_since", models.DateTimeField(null=True)),
                ("unseen_since", models.DateTimeField(null=True)),
                ("guest_failed", models.BooleanField(default=False)),
            ],
            options={
                "indexes": [
                    models.Index(fields=["-created_at", "-id"], name="snapshot_list"),
                    models.Index(fields=["organization", "-created_at", "-id"], name="snapshot_by_org"),
                    models.Index(fields=["source_id"], name="snapshot_by_source"),
                    models.Index(fields=["parent_id"], name="snapshot_by_parent"),
                    models.Index(
                        condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="snapshot_due"
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Block",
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
                ("digest", models.CharField(db_collation="C", max_length=64)),
                ("length", models.IntegerField()),
                ("stored_bytes", models.IntegerField(default=0)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("writing", "Writing"),
                            ("stored", "Stored"),
                            ("damaged", "Damaged"),
                            ("doomed", "Doomed"),
                        ],
                        default="writing",
                        max_length=8,
                    ),
                ),
                (
                    "payer",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="blocks",
                        to="snapshots.snapshot",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("state__in", ["stored", "damaged"])),
                        fields=("organization", "digest"),
                        name="one_block",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Hold",
            fields=[
                (
                    "holder_id",
                    models.CharField(db_collation="C", max_length=32, primary_key=True, serialize=False),
                ),
                (
                    "snapshot",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="holds",
                        to="snapshots.snapshot",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Use",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "snapshot",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="uses",
                        to="snapshots.snapshot",
                    ),
                ),
                (
                    "stream",
                    models.CharField(choices=[("entries", "Entries"), ("content", "Content")], max_length=8),
                ),
                ("position", models.IntegerField()),
                (
                    "block",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="uses",
                        to="snapshots.block",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("snapshot", "stream", "position"), name="one_use")
                ],
            },
        ),
    ]
