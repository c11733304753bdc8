from environments.kinds.workspaces.models import Environment
from kimo.console.links import changelist_url
from tests.support.console import logged_in_client
from tests.support.cost import insert_copies


def test_a_long_list_is_counted_only_near_the_page_and_can_be_read_to_its_end(api):
    insert_copies(
        Environment(pk=api.environment().id), 1000, **dict.fromkeys(("id", "name", "host"), "'env-' || n")
    )
    staff = logged_in_client(is_staff=True, is_superuser=True)
    assert "More than 550 environments" in staff.get(changelist_url(Environment)).text
    last = staff.get(changelist_url(Environment, p=21))
    assert (last.context["cl"].result_count, len(last.context["cl"].result_list)) == (1001, 1)
    assert "More than" not in last.text
