from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("workspaces", "0007_size_index")]

    operations = [
        migrations.AddField(
            model_name="environment",
            name="has_had_other_user",
            field=models.BooleanField(db_default=False, default=False),
        ),
    ]
