"""The page's screens that look into a Linux guest, in Chromium."""

import pytest
from playwright.sync_api import expect

import forkling

HOSTILE = "<img src=x onerror=alert(1)>"
# A preview that tries to get at the page around it, and at the daemon.
PREVIEW = """<body><script>
const attempt = async (work) => { try { await work(); return "got in" } catch { return "refused" } };
Promise.all([
  attempt(() => parent.sessionStorage.session),
  attempt(() => fetch("DAEMON/forkling/v1/sandboxes").then((answer) => answer.text())),
  attempt(() => sessionStorage.session.length),
  attempt(() => { top.location = "about:blank" }),
]).then((outcomes) => { document.body.textContent = outcomes })
</script>"""


def go(page, screen):
    page.get_by_role("link", name=screen, exact=True).click()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def type_in_terminal(page, line, answer):
    expect(page.get_by_text("Connected as root")).to_be_visible()
    page.get_by_label("Terminal input").focus()
    page.keyboard.type(line + "\n")
    expect(page.locator(".xterm-rows")).to_contain_text(answer)


@pytest.mark.slow
def test_one_sandbox_has_a_terminal_a_cell_files_processes_and_previews(
    open_page, client, cli, look, tmp_path
):
    sandbox = client.create(name="work")
    sandbox.write("/site/index.html", PREVIEW.replace("DAEMON", cli("start")))
    sandbox.write(f"/site/{HOSTILE}", HOSTILE)
    sandbox.start("exec python3 -m http.server 8123", cwd="/site")
    page = open_page()
    go(page, "work")
    expect(page.get_by_role("table", name="Processes")).to_contain_text("http.server 8123")
    look(page, "processes")

    go(page, "Terminal")
    type_in_terminal(page, "kept=4; echo $((kept * 10 + 2))", "42")
    look(page, "terminal")
    button(page, "Pause work").click()
    expect(page.get_by_text("It is paused")).to_be_visible()
    cli("stop")
    expect(page.get_by_text("connection to the daemon is lost")).to_be_visible()
    cli("start")
    expect(page.get_by_text("connection to the daemon is lost")).to_be_hidden()
    button(page, "Resume work").click()
    type_in_terminal(page, "echo $((kept * 111))", "444")
    page.keyboard.press("Shift+Tab")
    expect(page.get_by_role("link", name="Previews")).to_be_focused()

    go(page, "Python")
    page.get_by_label("Python code").fill(
        f"import matplotlib.pyplot as plt\nprint('{HOSTILE}')\nplt.plot([1, 4, 9]);"
    )
    page.get_by_label("Python code").press("Shift+Enter")
    expect(page.get_by_alt_text("A plot")).to_be_visible()
    expect(page.get_by_label("Result")).to_have_text(HOSTILE)
    look(page, "cell")
    page.get_by_label("Python code").fill("print('begun', flush=True)\nwhile True: pass")
    button(page, "Run").click()
    expect(page.get_by_label("Result")).to_have_text("begun")
    button(page, "Interrupt").click()
    expect(page.get_by_label("Error")).to_contain_text("KeyboardInterrupt")

    go(page, "Files")
    button(page, "site/").click()
    button(page, HOSTILE).click()
    expect(page.get_by_label("Contents")).to_have_text(HOSTILE)
    look(page, "files")
    (tmp_path / "sent").write_bytes(data := bytes(range(256)) * 600)
    button(page, "Upload").click()
    page.get_by_label("A file").set_input_files(tmp_path / "sent")
    page.get_by_role("dialog").get_by_role("button", name="Upload").click()
    button(page, "sent").click()
    expect(page.get_by_text("It is not text")).to_be_visible()
    with page.expect_download() as download:
        button(page, "Download").click()
    assert download.value.path().read_bytes() == data == sandbox.read_bytes("/site/sent")

    go(page, "Previews")
    button(page, "Port 8123").click()
    expect(page.frame_locator("iframe").locator("body")).to_have_text("refused,refused,refused,refused")
    page.set_viewport_size({"width": 375, "height": 700})
    look(page, "preview-phone")


@pytest.mark.slow
def test_two_nodes_of_a_search_show_their_diff(open_page, sandbox, look):
    sandbox.write("/work/n", "1\n")
    steps = ["n + 1", "n * 3", "n * n - 2"]
    found = forkling.beam_search(
        sandbox.checkpoint("start"),
        lambda node: steps,
        lambda fork: -abs(int(fork.read_text("/work/n")) - 34),
        apply=lambda fork, step: fork.run(
            f"n=$(cat n); echo $(({step})) > n; echo $n became $(cat n)", cwd="/work"
        ),
        width=2,
        depth=3,
        prune=False,
    )
    page = open_page(color_scheme="dark")
    go(page, "Tree")
    canvas = page.get_by_label("A tree of")
    canvas.press("b")
    expect(page.get_by_label("Output")).to_have_text(found.best.output)
    look(page, "search")
    page.evaluate("sessionStorage.compared = '/work'")
    for key in ("c", "ArrowLeft"):
        canvas.press(key)
    differences = page.get_by_label("Differences")
    expect(differences).to_contain_text("M /work/n")
    before, after = found.best.output.split()[::2]
    expect(differences.locator(".removed").last).to_have_text(f"-{after}")
    expect(differences.locator(".added").last).to_have_text(f"+{before}")
    differences.scroll_into_view_if_needed()
    look(page, "diff")
