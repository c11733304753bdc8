from django.db import migrations, models

FIELDS: dict[str, models.Field] = {
    "code": models.TextField(blank=True, db_default="", default=""),
    "context": models.CharField(blank=True, db_default="", default="", max_length=64),
    "language": models.CharField(blank=True, db_default="", default="", max_length=32),
    "results_head": models.BinaryField(db_default=b"", default=bytes),
    "results_tail": models.BinaryField(db_default=b"", default=bytes),
    "results_bytes": models.IntegerField(db_default=0, default=0),
    "frames_bytes": models.IntegerField(db_default=0, default=0),
    "execution_count": models.IntegerField(null=True),
    "exception": models.JSONField(null=True),
}


class Migration(migrations.Migration):
    dependencies = [("runs", "0003_run_output_total")]

    operations = [migrations.AddField("run", name, field) for name, field in FIELDS.items()]
