"""The guide "A notebook for everyone", followed in a browser with a real OpenID provider."""

import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support import guides
from tests.support.browser import confirm_action, save_screenshot
from tests.support.cli import Cli
from tests.support.needs import needs_egress
from tests.support.people import openid_provider
from tests.support.waiting import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def school(new_stack, tmp_path, package_index, monkeypatch):
    with (
        openid_provider(monkeypatch) as provider,
        new_stack(tmp_path, **provider.environ, **package_index.environ) as stack,
    ):
        stack.provider = provider
        yield stack
        assert not stack.crashes()


@pytest.fixture
def visit(school, page):
    def sign_in(name, url):
        """Open the URL in a browser of the person's own, sign in at the provider, and return the page."""
        school.provider.set_user(name, groups=["students"])
        own = page.context.browser.new_page(viewport={"width": 1440, "height": 900})
        own.on("dialog", lambda dialog: dialog.accept())  # JupyterLab asks before it is left.
        own.goto(url)
        save_screenshot(own, "login-with-provider")
        own.get_by_role("button", name="Sign in with single sign-on").click()
        own.get_by_placeholder("sub").fill(name)
        own.get_by_role("button", name="Authorize").click()
        return own

    return sign_in


@needs_egress
def test_three_people_follow_one_link_into_three_jupyterlabs(school, visit, tmp_path, package_index):
    package_index.add("jupyterlab")
    (guide,) = guides.NOTEBOOK_GUIDE
    guides.run_guide(school, ROOT, guide, tmp_path, guides.NOTEBOOK_GUIDE)
    (link,) = school.api.all("launch-links")

    pages = {name: visit(name, link["url"]) for name in ("ann", "bob", "cai")}
    for page in pages.values():
        expect(page.locator(".jp-LauncherCard[data-category=Notebook]").first).to_be_visible(timeout=400_000)
    environments = {each["owner"][:3]: each for each in school.api.all("environments", project="class")}
    assert {name: page.url.partition("/lab")[0] for name, page in pages.items()} == {
        name: each["url"] for name, each in environments.items()
    }
    ann, bob, cai = pages.values()
    ann.locator(".jp-LauncherCard[data-category=Notebook]").first.click()
    expect(ann.locator("#jp-main-statusbar")).to_contain_text("Idle", timeout=60_000)
    ann.locator(".jp-Notebook .cm-content").first.fill("print(open('answer.txt', 'w').write('forty-two'))")
    ann.keyboard.press("Shift+Enter")
    expect(ann.locator(".jp-OutputArea-output")).to_have_text("9")

    for name, page in pages.items():
        for other in environments.keys() - {name}:
            assert page.goto(f"{environments[other]['url']}/lab").status == 404
    save_screenshot(cai, "someone-elses-notebook")

    ann.goto(school.summary["Console"])
    save_screenshot(ann, "front-page-of-a-user")
    ann.goto(f"{school.summary['Console']}workspaces/environment/{environments['ann']['id']}/change/")
    confirm_action(ann, "Share", shared_with="bob@example.com")
    save_screenshot(ann, "shared-environment")
    answer = f"{environments['ann']['url']}/lab/tree/answer.txt"
    bob.goto(answer)
    expect(bob.locator(".jp-FileEditor")).to_contain_text("forty-two", timeout=60_000)
    assert cai.goto(answer).status == 404

    school.api.post(f"environments/{environments['ann']['id']}:suspend")
    ann.goto(f"{link['url']}?path=/lab/tree/answer.txt")
    expect(ann.locator(".jp-FileEditor")).to_contain_text("forty-two", timeout=120_000)
    assert len(school.api.all("environments", project="class")) == 3


def test_kimo_login_gets_a_persons_key_through_the_browser(school, visit, tmp_path):
    school.api.create("sign-in-rules", group="students", role="member")
    variables = {"XDG_CONFIG_HOME": str(tmp_path / "config")}
    command = [sys.executable, "-m", "kimo", "login", school.origin, "--no-browser"]
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as login:
        try:
            url, code = (login.stderr.readline().split()[-1] for _ in range(2))
            page = visit("ann", url)
            for typed, shown in (("BBBB-BBBB", "not the code"), (code.lower(), "back to your terminal")):
                page.get_by_label("The code in your terminal").fill(typed)
                save_screenshot(page, "cli-login")
                page.get_by_role("button", name="Approve").click()
                expect(page.locator("body")).to_contain_text(shown)
            assert re.match(r"Logged in as ann@example.com \(member\)", login.communicate(timeout=60)[1])
        finally:
            login.kill()

    kimo = Cli(**variables)
    assert (tmp_path / "config/kimo/credentials.json").stat().st_mode & 0o777 == 0o600
    assert kimo.json("environments", "create", "demo-web", "--owner", "me")["owner"] == "ann@example.com"
    kimo("logout")
    (key,) = (each for each in school.api.all("keys") if each["member"])
    assert all([key["revoked_at"], key["expires_at"], key["last_used_at"]])
    assert "kimo login" in kimo.error("environments", "list")
