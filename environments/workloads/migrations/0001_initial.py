from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="LoginLink",
            fields=[
                (
                    "digest",
                    models.CharField(db_collation="C", max_length=64, primary_key=True, serialize=False),
                ),
                ("workload_id", models.CharField(db_collation="C", max_length=32)),
                ("actor", models.TextField()),
                ("expires_at", models.DateTimeField(db_index=True)),
            ],
        ),
    ]
