import django.db.models.deletion
import django.db.models.functions.text
import django.utils.timezone
import django_fsm
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Organization",
            fields=[
                (
                    "id",
                    models.CharField(
                        db_collation="C", editable=False, max_length=32, primary_key=True, serialize=False
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                ("name", models.CharField(max_length=100)),
                ("max_sessions", models.PositiveIntegerField(blank=True, null=True)),
                ("spend_cap", models.DecimalField(blank=True, decimal_places=12, max_digits=24, null=True)),
                ("billing_details", models.TextField(blank=True)),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Member",
            fields=[
                (
                    "id",
                    models.CharField(
                        db_collation="C", editable=False, max_length=32, primary_key=True, serialize=False
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                (
                    "organization",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="members",
                        to="projects.organization",
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="memberships",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                ("role", models.CharField(choices=[("owner", "Owner"), ("member", "Member")], max_length=16)),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("organization", "user"), name="member_once")],
            },
        ),
        migrations.CreateModel(
            name="Project",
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
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="projects",
                        to="projects.organization",
                    ),
                ),
                ("name", models.CharField(max_length=100)),
                (
                    "state",
                    django_fsm.FSMField(
                        choices=[("enabled", "Enabled"), ("disabled", "Disabled")],
                        default="enabled",
                        editable=False,
                        max_length=50,
                    ),
                ),
                ("max_instances_per_team", models.PositiveIntegerField(blank=True, null=True)),
                ("max_sessions", models.PositiveIntegerField(blank=True, null=True)),
                ("closes_at", models.DateTimeField(blank=True, null=True)),
                ("spend_cap", models.DecimalField(blank=True, decimal_places=12, max_digits=24, null=True)),
                ("capped_by", models.CharField(blank=True, editable=False, max_length=16)),
                ("capped_until", models.DateTimeField(editable=False, null=True)),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        models.F("organization"),
                        django.db.models.functions.text.Upper("name"),
                        name="project_name",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="ApiKey",
            fields=[
                (
                    "id",
                    models.CharField(
                        db_collation="C", editable=False, max_length=32, primary_key=True, serialize=False
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                (
                    "organization",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="keys",
                        to="projects.organization",
                    ),
                ),
                (
                    "project",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="keys",
                        to="projects.project",
                    ),
                ),
                (
                    "member",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="keys",
                        to="projects.member",
                    ),
                ),
                ("name", models.CharField(max_length=100)),
                ("staff", models.BooleanField(default=False)),
                ("only", models.CharField(blank=True, choices=[("instances", "Instances")], max_length=16)),
                ("digest", models.CharField(db_collation="C", editable=False, max_length=64, unique=True)),
                ("hint", models.CharField(blank=True, editable=False, max_length=16)),
                ("revoked_at", models.DateTimeField(editable=False, null=True)),
            ],
            options={
                "verbose_name": "API key",
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(("staff", False), ("project", None), _connector="OR"),
                        name="staff_key_has_no_project",
                    ),
                    models.CheckConstraint(
                        condition=models.Q(
                            ("only", ""), models.Q(("project", None), _negated=True), _connector="OR"
                        ),
                        name="limited_key_has_project",
                    ),
                ],
            },
        ),
    ]
