import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Change",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("kind", models.CharField(max_length=32)),
                ("subject", models.CharField(db_collation="C", max_length=32)),
                ("source", models.CharField(max_length=32, null=True)),
                ("target", models.CharField(max_length=32)),
                ("at", models.DateTimeField()),
                ("reason", models.TextField()),
                ("actor", models.TextField()),
            ],
            options={
                "indexes": [
                    models.Index(fields=["subject", "id"], name="change_trace"),
                    models.Index(
                        condition=models.Q(("target__in", ("failed", "Failed", "error"))),
                        fields=["kind", "-at"],
                        name="change_failures",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="IdempotentRequest",
            fields=[
                (
                    "key_digest",
                    models.CharField(db_collation="C", max_length=64, primary_key=True, serialize=False),
                ),
                ("fingerprint", models.CharField(max_length=64)),
                ("sealed_answer", models.TextField()),
                ("created_at", models.DateTimeField(db_index=True, default=django.utils.timezone.now)),
            ],
        ),
        migrations.CreateModel(
            name="Counter",
            fields=[
                ("name", models.TextField(db_collation="C", primary_key=True, serialize=False)),
                ("used", models.PositiveIntegerField()),
            ],
        ),
        migrations.CreateModel(
            name="Tries",
            fields=[
                (
                    "digest",
                    models.CharField(db_collation="C", max_length=64, primary_key=True, serialize=False),
                ),
                ("used", models.PositiveIntegerField()),
                ("lapses_at", models.DateTimeField(db_index=True)),
            ],
        ),
        migrations.CreateModel(
            name="Email",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("to", models.TextField()),
                ("subject", models.TextField()),
                ("body", models.TextField()),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("due_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.CreateModel(
            name="Installation",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("label", models.CharField(max_length=16)),
            ],
        ),
    ]
