"""Fills in the columns that updates need, for environments that an earlier release made."""

from django.db import migrations

FILL = """
    UPDATE workspaces_environment
    SET last_update_id = publication_id,
        good_versions = CASE
            WHEN state IN ('active', 'suspended')
            THEN jsonb_build_array(jsonb_build_array(started_template_id, ''))
            ELSE '[]'::jsonb
        END
    WHERE state <> 'deleted'
"""


class Migration(migrations.Migration):
    dependencies = [("workspaces", "0002_updates")]
    operations = [migrations.RunSQL(FILL, migrations.RunSQL.noop)]
