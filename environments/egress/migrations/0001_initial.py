import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [("sandboxes", "0007_lasting_pauses")]

    operations = [
        migrations.CreateModel(
            name="EgressRefusal",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(blank=True, max_length=253)),
                ("port", models.PositiveIntegerField()),
                ("reason", models.CharField(max_length=32)),
                ("count", models.PositiveBigIntegerField()),
                ("first_at", models.DateTimeField()),
                ("last_at", models.DateTimeField()),
                (
                    "session",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="egress_refusals",
                        to="sandboxes.session",
                    ),
                ),
            ],
            options={
                "ordering": ["-last_at", "-id"],
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(
                        fields=("session", "name", "port", "reason"), name="egress_refusal_once"
                    )
                ],
            },
        ),
    ]
