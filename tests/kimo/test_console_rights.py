import pytest
from django.apps import apps
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Permission, User
from django.test import Client

from projects.models import Project

CONFIRMED = {"_form_submitted": "True"}


@pytest.fixture
def disable(organization):
    return f"/admin/projects/project/{organization.projects.get().pk}/disable/"


@pytest.mark.parametrize("path", ["/admin/pods/", "/admin/workspaces/environment/"])
def test_pages_need_a_login_and_a_permission(organization, client, path):
    assert client.get(path).status_code == 302
    client.force_login(User.objects.create_user("helper", is_staff=True))
    assert client.get(path).status_code == 403


def test_an_action_needs_the_right_to_change(client, disable):
    create_permissions(apps.get_app_config("projects"), verbosity=0)
    user = User.objects.create_user("helper", is_staff=True)
    user.user_permissions.add(Permission.objects.get(codename="view_project"))
    client.force_login(user)
    assert client.post(disable, CONFIRMED).status_code == 403
    user.user_permissions.add(Permission.objects.get(codename="change_project"))
    client.post(disable, CONFIRMED)
    assert not Project.objects.get().enabled


def test_neither_a_link_nor_another_site_nor_a_form_changes_a_state(disable):
    strict, lax = Client(enforce_csrf_checks=True), Client()
    for client in (strict, lax):
        client.force_login(User.objects.get_or_create(username="a", is_staff=True, is_superuser=True)[0])
    strict.get(disable, CONFIRMED)
    assert strict.post(disable, CONFIRMED).status_code == 403
    assert lax.post(disable.replace("disable", "change"), {"state": "disabled"}).status_code == 403
    assert Project.objects.get().enabled
