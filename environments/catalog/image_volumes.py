"""What is known of the VOLUME folders of a version's images, which a pod on Kubernetes must be told."""

from django.db import transaction

from environments.catalog.models import BUILT_IMAGE, Template
from environments.runtime.layouts import clean_volumes
from environments.runtime.spec import MAX_IMAGE_VOLUMES, KnownVolumes
from kimo.core.errors import Invalid


def known_folders(template: Template) -> dict[str, KnownVolumes]:
    """Return the VOLUME folders of each program, by its name, which is "" for the main command.

    Programs that run the default image are left out. Raises Invalid if an image has too many.
    """
    definition, known = template.definition, {}
    main = definition.image or (BUILT_IMAGE if definition.has_image else None)
    images = {"": main} | {service.name: service.image or main for service in definition.services}
    for program, given in images.items():
        if given is None:
            continue
        image = template.images.get(given)
        if image and image.volumes is not None:
            known[program] = KnownVolumes(image.volumes, is_complete=True)
        else:
            known[program] = KnownVolumes(tuple(template.found_volumes.get(program, ())), is_complete=False)
        if len(known[program].paths) > MAX_IMAGE_VOLUMES:
            raise Invalid(
                f"The image {image.pinned if image else given} has more than {MAX_IMAGE_VOLUMES} volumes."
            )
    return known


@transaction.atomic
def record_found(template: Template, found: dict[str, tuple[str, ...]]) -> bool:
    """Add the folders that a pod has found to those that later pods keep, and return whether any is new."""
    row = Template.objects.filter(pk=template.pk)
    stored = row.select_for_update(no_key=True).values_list("found_volumes", flat=True).get()
    template.found_volumes = stored | {
        program: list(clean_volumes([*stored.get(program, ()), *folders]))
        for program, folders in found.items()
    }
    row.update(found_volumes=template.found_volumes)
    return template.found_volumes != stored
