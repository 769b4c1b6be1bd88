"""The page's screens that need no Linux guest, in Chromium."""

import json
import os
import random
import re
import statistics
import subprocess

from playwright.sync_api import expect

HOSTILE = "<img src=x onerror=alert(1)>"
PHONE = {"viewport": {"width": 375, "height": 700}, "color_scheme": "dark"}


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def go(page, screen):
    page.get_by_role("link", name=screen, exact=True).click()


def rows(page, table):
    return page.get_by_role("table", name=table, exact=True).locator("tbody tr")


def test_sandboxes_are_made_filtered_paused_forked_and_removed_by_keyboard(open_page, client, look):
    page = open_page()
    assert "ticket" not in page.url
    for screen, words in [
        ("Tree", "tree is empty"),
        ("Templates", "No builds"),
        ("Speed", "Nothing has been timed"),
    ]:
        go(page, screen)
        expect(page.get_by_text(words)).to_be_visible()
    go(page, "Sandboxes")
    expect(page.get_by_text("No sandboxes yet")).to_be_visible()
    look(page, "empty")

    button(page, "Create a sandbox").press("Enter")
    expect(page.get_by_label("Name")).to_be_focused()
    page.keyboard.type("no good")
    page.get_by_label("Template").select_option("probe")
    page.get_by_label("Name").press("Enter")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("no good")
    look(page, "create-refused")
    page.get_by_label("Name").fill("first")
    page.get_by_label("Name").press("Enter")
    button(page, "Fork first").press("Enter")
    expect(rows(page, "Sandboxes")).to_have_count(2)
    button(page, "Pause first").press("Enter")
    expect(button(page, "Resume first")).to_be_focused()

    client.create("probe", labels={"note": HOSTILE})
    expect(rows(page, "Sandboxes").first).to_contain_text(re.compile(f"{re.escape(HOSTILE)}.*MiB"))
    expect(rows(page, "Events").nth(1)).to_contain_text("sandbox paused")
    look(page, "sandboxes")
    page.get_by_label("Filter").fill("note=<IMG")
    expect(rows(page, "Sandboxes")).to_have_count(1)
    page.get_by_label("State").select_option("paused")
    expect(page.get_by_text("No sandbox matches")).to_be_visible()
    page.get_by_label("Filter").fill("")

    button(page, "Remove first").press("Enter")
    expect(button(page, "Cancel")).to_be_focused()
    page.keyboard.press("Enter")
    button(page, "Resume first").press("Enter")
    page.get_by_label("State").select_option("running")
    button(page, "Remove first").press("Enter")
    button(page, "Remove").press("Enter")
    expect(rows(page, "Sandboxes")).to_have_count(2)
    assert len(client.sandboxes()) == 2 and not page.locator("main img").count()


def test_the_tree_grows_and_its_nodes_are_forked_and_rolled_back_to(open_page, client, sandbox, look):
    page = open_page()
    go(page, "Tree")
    expect(page.get_by_text("1 node", exact=True)).to_be_visible()
    start = sandbox.checkpoint("clean")
    for score in (1, 9, 4):
        with start.fork() as fork:
            fork.checkpoint(f"try-{score}", score=score, output=f"{HOSTILE} {score}")
    canvas, node = page.get_by_label("A tree of 5 nodes"), page.get_by_role("complementary")
    for key, name in [
        ("b", "try-9"),
        ("ArrowDown", "try-4"),
        ("ArrowLeft", "clean"),
        ("ArrowRight", "try-1"),
    ]:
        canvas.press(key)
        expect(node.get_by_role("heading").first).to_contain_text(name)
    box = canvas.bounding_box()
    canvas.click(position={"x": box["width"] / 2 - 53 + 230, "y": box["height"] / 2})
    expect(node.get_by_label("Output")).to_have_text(f"{HOSTILE} 9")
    look(page, "tree-small")

    button(page, "Roll back to it").click()
    expect(page.get_by_role("dialog").get_by_role("combobox")).to_have_value(sandbox.id)
    button(page, "Roll back").click()
    expect(page.get_by_role("status")).to_contain_text("start is at try-9")
    assert sandbox.info()["checkpoint"]["id"] == client.checkpoint("try-9").id
    button(page, "Fork try-9").click()
    expect(page.get_by_text("6 nodes")).to_be_visible()
    go(page, "Show only its descendants")
    expect(page.get_by_text("2 nodes")).to_be_visible()


FRAME_TIMES = """async (canvas) => {
    const times = [], box = canvas.getBoundingClientRect();
    for (let step = 0; step < 120; step++) {
        const at = {clientX: box.x + box.width / 2, clientY: box.y + box.height / 2};
        const began = performance.now();
        canvas.dispatchEvent(new WheelEvent("wheel", {deltaY: step < 60 ? -80 : 80, view: window, ...at}));
        await new Promise(requestAnimationFrame);
        times.push(performance.now() - began);
    }
    return times;
}"""


def test_a_large_tree_is_drawn_and_zoomed(open_page, sandbox, sized, look):
    count, chance = sized(10_000, 200), random.Random(1)
    nodes = [(sandbox.checkpoint(), 0.0)]
    while len(nodes) < count - 1:
        parent, score = chance.choice(nodes)
        sandbox.rollback(parent)
        for _ in range(min(chance.randint(1, 6), count - 1 - len(nodes))):
            score += chance.uniform(-1, 1.5)
            nodes.append((sandbox.checkpoint(score=score), score))
    page = open_page()
    go(page, "Tree")
    canvas = page.get_by_label(f"A tree of {count:,} nodes")
    canvas.press("b")
    best, _ = max(nodes, key=lambda node: node[1])
    expect(page.get_by_role("complementary").get_by_role("heading").first).to_contain_text(best.id[:12])
    look(page, "tree-large")
    times = canvas.evaluate(FRAME_TIMES)
    print(f"{count} nodes, ms a frame: median {statistics.median(times):.1f}, worst {max(times):.1f}")
    whole = canvas.screenshot()
    canvas.press("+")
    assert canvas.screenshot() != whole


def test_templates_and_speed_show_this_daemon_at_any_width(open_page, sandbox, cli, look):
    cli("template", "build", "saved", "--from", "start")
    subprocess.run(
        [os.environ["FORKLING_PROGRAM"], "template", "build", "broken", "--from", "nobody"], check=False
    )
    cli("stop")
    sandbox.resume()
    sandbox.forks(3)
    for name, options in [("", {}), ("-phone", PHONE)]:
        page = open_page(**options)
        expect(rows(page, "Sandboxes")).to_have_count(4)
        look(page, f"list{name}")
        go(page, "Templates")
        expect(rows(page, "Templates")).to_contain_text(["saved"])
        expect(rows(page, "Builds")).to_contain_text(["failed", "ready"])
        expect(page.get_by_label("Build log")).to_contain_text("nobody")
        look(page, f"templates{name}")
        go(page, "Speed")
        expect(rows(page, "Operations")).to_contain_text([re.compile(r"fork[\d.]+ ms[\d.]+ ms1"), "resume"])
        expect(page.get_by_text(re.compile(r"\d+% shared 4 running"))).to_be_visible()
        look(page, f"speed{name}")
        go(page, "Tree")
        page.get_by_label("A tree of").press("ArrowRight")
        look(page, f"tree{name}")
    assert page.evaluate("document.documentElement.dataset.theme") == "dark"
    button(page, "Light").click()
    page.reload()
    expect(button(page, "Dark")).to_be_visible()
    go(page, "Templates")
    button(page, "Remove saved").click()
    button(page, "Remove").click()
    expect(page.get_by_text("No templates of your own")).to_be_visible()


def test_it_needs_a_key_and_obeys_its_project_and_role(open_page, sandbox, cli, look, monkeypatch):
    link = cli("ui", "--print")
    expect(rows(open_page(link), "Sandboxes")).to_have_count(1)
    page = open_page(link)
    expect(page.get_by_role("alert")).to_contain_text("was used")
    look(page, "sign-in")

    def sign_in(key):
        page.get_by_label("Key", exact=True).fill(key)
        button(page, "Sign in").click()

    sign_in("wrong")
    expect(page.get_by_role("alert")).to_contain_text("That key is wrong")
    sign_in(cli("key", "create", "viewer", "--role", "read-only") + " ")
    expect(rows(page, "Sandboxes")).to_have_count(1)
    expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)
    go(page, "start")
    expect(page.get_by_text("Your key is read-only")).to_be_visible()
    go(page, "Speed")
    expect(page.get_by_text("Latencies cover all projects")).to_be_visible()
    cli("key", "revoke", "viewer")
    expect(page.get_by_role("alert")).to_contain_text("revoked")

    cli("project", "create", "other")
    with monkeypatch.context() as patch:
        patch.setenv("FORKLING_KEY", cli("key", "create", "theirs", "--project", "other"))
        page = open_page()
    expect(page.get_by_text("No sandboxes yet")).to_be_visible()
    page.goto(f"{cli('start')}/ui/#/sandboxes/{sandbox.id}")
    expect(page.get_by_role("alert")).to_contain_text("no sandbox")
    look(page, "failed")
    assert not page.context.cookies()


def test_a_lost_connection_shows_and_mends(open_page, sandbox, cli, kill_daemon, look):
    page, asked = open_page(), []
    page.on("request", lambda request: asked.append(request.url))
    expect(rows(page, "Sandboxes")).to_have_count(1)
    page.reload()
    expect(rows(page, "Sandboxes")).to_contain_text(["running"])
    kill_daemon()
    expect(page.get_by_text("connection to the daemon is lost")).to_be_visible()
    look(page, "offline")
    address = json.loads(cli("start", "--json"))["url"]
    expect(rows(page, "Sandboxes")).to_contain_text(["interrupted"])
    expect(page.get_by_role("alert")).to_have_count(0)
    assert asked and all(url.startswith(f"{address}/") for url in asked)
