"""Gives sessions the new default of `final_snapshot`. False was the old one, and so no choice."""

from django.db import migrations

FILL = "UPDATE sandboxes_session SET final_snapshot = NULL WHERE NOT final_snapshot"


class Migration(migrations.Migration):
    dependencies = [("sandboxes", "0002_keep_files")]
    operations = [migrations.RunSQL(FILL, migrations.RunSQL.noop)]
