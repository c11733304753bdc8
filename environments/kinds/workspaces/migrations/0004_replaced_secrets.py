from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("workspaces", "0003_first_versions")]

    operations = [
        migrations.AddField(
            "environment", "sealed_replaced_secrets", models.TextField(blank=True, db_default="", default="")
        ),
        migrations.AddField(
            "environment", "secrets_changed_in", models.PositiveIntegerField(db_default=0, default=0)
        ),
        # Nothing reads this nullable column. It stays, so that the last release can run beside this one.
        migrations.SeparateDatabaseAndState(
            state_operations=[migrations.RemoveField("update", "source_revision")]
        ),
    ]
