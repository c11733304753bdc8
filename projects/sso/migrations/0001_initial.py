import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("projects", "0002_people_and_quotas"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="SignInRule",
            fields=[
                (
                    "id",
                    models.CharField(
                        db_collation="C", editable=False, max_length=32, primary_key=True, serialize=False
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                ("group", models.CharField(blank=True, max_length=255)),
                ("domain", models.CharField(blank=True, max_length=255, verbose_name="email domain")),
                (
                    "role",
                    models.CharField(
                        choices=[("owner", "Owner"), ("member", "Member"), ("user", "User")], max_length=16
                    ),
                ),
                ("project_ids", models.JSONField(null=True)),
                ("excluded", models.ManyToManyField(related_name="+", to=settings.AUTH_USER_MODEL)),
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
                "verbose_name": "sign-in rule",
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(("domain", ""), ("group", ""), _negated=True),
                        name="rule_matches_something",
                    )
                ],
            },
        ),
    ]
