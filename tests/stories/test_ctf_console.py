"""Tests of a CTF organiser's pages and a player's pages, in a real browser."""

import re

from playwright.sync_api import expect

from tests.support.api import Instance
from tests.support.browser import confirm_action, expect_state, save_screenshot, submit_create_form
from tests.support.needs import only_local
from tests.support.waiting import eventually

TEAM = "<b>Équipe</b> 🚩"


@only_local
def test_an_instance_is_launched_from_a_pool_counts_down_and_is_extended_and_deleted(stack, page, console):
    template = stack.api.template(name="warm-one", pool_size=2, pool_for="instances", ttl="30m", max_ttl="4h")
    eventually(lambda: stack.api.read(f"templates/{template['id']}")["spares"] == 2)
    console("")
    level = page.get_by_role("link", name=re.compile(r"warm-one.*2 of 2"))
    page.goto(stack.origin + level.get_attribute("href"))  # A click could race with a refresh.
    expect(page.locator("#spares tbody tr")).to_have_count(2)
    save_screenshot(page, "pool")

    console("challenges/instance/add/")
    submit_create_form(page, template="warm-one", team=TEAM)
    expect(page.locator(".kimo-fields .kimo-pill")).to_have_text("Running")
    instance = Instance(stack.api, stack.api.all("instances", team=TEAM)[0])
    console("challenges/instance/?q=Équipe&state=Running")
    timer = page.locator("tr", has_text=TEAM).get_by_role("timer")
    expect(timer).to_have_text(re.compile(r"0:2\d:\d\d"))
    expect(timer).not_to_have_text(timer.inner_text())
    save_screenshot(page, "instances")
    page.get_by_role("link", name=instance["name"]).click()
    expect(page.locator("body")).to_contain_text(instance.url)
    confirm_action(page, "Extend", ttl="1 min", answer="cannot be less than the present 1800 s")
    page.reload()
    confirm_action(page, "Extend", ttl="2H")
    expect(page.get_by_role("timer")).to_have_text(re.compile(r"1:5\d:\d\d"))
    save_screenshot(page, "instance")
    confirm_action(page, "Restart")
    assert instance["generation"] == 2
    expect_state(page, "Running")
    confirm_action(page, "Delete")
    assert instance.trace()[-1]["actor"] == "user:admin"


@only_local
def test_a_player_sees_the_challenge_and_never_its_output(stack, page):
    demo = stack.api.instance(template="demo-web").becomes("Running")
    page.goto(demo.url)
    page.get_by_label("Title").fill("' OR 1=1--")
    page.get_by_role("button").click()
    expect(page.locator("ul")).to_contain_text(demo["flag"])
    save_screenshot(page, "demo-web")
    dying = stack.api.instance({"command": 'echo "$FLAG"; [ ! -e ran ] && touch ran && exec python3 app.py'})
    stack.request(dying.becomes("Running"), "/exit")
    assert page.goto(dying.becomes("Unhealthy").url).status == 503
    expect(page.get_by_role("heading")).to_contain_text("is down")
    assert dying["flag"] not in stack.request(dying, headers={"Accept": "text/html"}).text
    save_screenshot(page, "instance-down")


@only_local
def test_a_webhook_shows_each_attempt_and_replays(stack, page, console, receiver):
    scoreboard = receiver(status=500, answer=b"<script>document.title = 'owned'</script>")
    webhook = stack.api.create(
        "webhooks", url=scoreboard.url, events=["template.ready"], description="Scoreboard"
    )
    stack.api.template()
    eventually(lambda: stack.api.all(f"webhooks/{webhook['id']}/deliveries")[0]["attempts"])
    console("webhooks/webhook/?state=enabled")
    save_screenshot(page, "webhooks")
    page.get_by_role("link", name=scoreboard.url).click()
    save_screenshot(page, "webhook")
    page.get_by_role("link", name="template.ready").click()
    request = scoreboard.requests[0]
    for text in (request.body.decode(), request.headers["webhook-signature"], scoreboard.answer.decode()):
        expect(page.locator("body")).to_contain_text(text)
    save_screenshot(page, "delivery")
    scoreboard.status = 200
    confirm_action(page, "Replay")
    # The first delivery may have been tried again meanwhile, so the requests cannot be counted.
    eventually(lambda: stack.api.all(f"webhooks/{webhook['id']}/deliveries")[0]["state"] == "succeeded")
    assert set(scoreboard.types()) == {"template.ready"}
    console(f"webhooks/event/{request.event['id']}/change/")
    expect(page.locator("#deliveries tbody tr")).to_have_count(1)  # The pending one was sent, and no other.
    confirm_action(page, "Replay")
    expect(page.locator("#deliveries tbody tr")).to_have_count(2)
    save_screenshot(page, "event")
    page.get_by_role("link", name="All deliveries").click()
    expect(page.locator("#result_list tbody tr")).to_have_count(2)
    save_screenshot(page, "deliveries")
    console(f"webhooks/webhook/{webhook['id']}/change/")
    for label in ("Disable", "Enable", "Ping"):
        confirm_action(page, label)
    eventually(lambda: "webhook.ping" in scoreboard.types())
