import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import environments.compat.e2b.templates.models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("catalog", "0004_log_times"),
        ("projects", "0002_people_and_quotas"),
    ]

    operations = [
        migrations.CreateModel(
            name="CopiedFiles",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("files_hash", models.CharField(max_length=64)),
                ("size_bytes", models.BigIntegerField()),
                ("is_stored", models.BooleanField(default=False)),
                ("touched_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "organization",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="projects.organization",
                    ),
                ),
            ],
            options={
                "indexes": [models.Index(fields=["organization", "files_hash"], name="e2b_files_by_hash")],
            },
        ),
        migrations.CreateModel(
            name="TagAssignment",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("tag", models.CharField(max_length=128)),
                ("build_id", models.CharField(max_length=36)),
                ("assigned_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "version",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="e2b_tags",
                        to="catalog.template",
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("version", "tag"), name="e2b_tag_once")],
            },
        ),
        migrations.CreateModel(
            name="TemplateBuild",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=environments.compat.e2b.templates.models.new_uuid,
                        max_length=36,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("name", models.CharField(max_length=40)),
                ("given_name", models.TextField()),
                ("tags", models.JSONField(default=list)),
                ("tier", models.IntegerField(null=True)),
                ("context_digest", models.CharField(blank=True, max_length=71)),
                ("stored_recipe", models.JSONField(null=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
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
                    "version",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="e2b_builds",
                        to="catalog.template",
                    ),
                ),
            ],
            options={
                "indexes": [models.Index(fields=["organization", "name"], name="e2b_build_by_name")],
            },
        ),
    ]
