from typing import Any

from django.db import migrations


def name_the_user(apps: Any, schema_editor: Any) -> None:
    """Write `user: 1000` into each stored version that has an image and no user.

    They ran as that user, and from now on no user means the image's own. Their digests stay as they are.
    """
    versions = apps.get_model("catalog", "Template").objects
    for pk, definition in list(versions.values_list("pk", "stored_definition")):
        programs = [definition, *definition.get("services", [])]
        has_image = definition.get("containerfile") or any(each.get("image") for each in programs)
        if has_image and definition.get("user") is None:
            versions.filter(pk=pk).update(stored_definition=definition | {"user": 1000})


class Migration(migrations.Migration):
    dependencies = [("catalog", "0001_initial")]
    operations = [migrations.RunPython(name_the_user, migrations.RunPython.noop)]
