from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("snapshots", "0003_own_bytes"),
    ]

    operations = [
        migrations.AddField(
            model_name="snapshot",
            name="sealed_env",
            field=models.TextField(blank=True, db_default="", default=""),
        ),
        migrations.AlterField(
            model_name="snapshot",
            name="origin",
            field=models.CharField(
                choices=[
                    ("pod", "its source's running pod"),
                    ("store", "a helper pod, once its source has no other"),
                    ("pod_or_store", "whichever of those there is"),
                    ("archive", "its template's archive"),
                    ("parent", "the snapshot that its source sleeps in"),
                ],
                db_default="pod",
                default="pod",
                max_length=16,
            ),
        ),
    ]
