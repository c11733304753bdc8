from django.db import migrations, models
from django.db.models.functions import Now


class Migration(migrations.Migration):
    dependencies = [("catalog", "0003_found_volumes")]

    operations = [migrations.AddField("logpiece", "written_at", models.DateTimeField(db_default=Now()))]
