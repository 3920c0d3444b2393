"""The page, in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "</script><script>document.title = 'run'</script><!--<img src=x onerror=alert(1)> &amp;"
NAME = "<b>tuned & {{ 7 * 7 }}"


@pytest.fixture
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


def test_it_sorts_needs_no_network_and_keeps_text_as_text(
    write_results, compare, browser, tmp_path
):
    same = [(f"雨{number}", f"雨{number}") for number in range(57)]
    before = [*same, ("a", "gained"), ("lost", "lost"), ("b", f"{MARKUP}!")]
    after = [*same, ("gained", "gained"), ("c", "lost"), (MARKUP, f"{MARKUP}!")]
    write_results("base", before, [1.0] * 57 + [9.0, 1.0, 5.0])
    write_results(NAME, after, [1.0] * 57 + [0.5, 3.0, 4.0])
    compare("base", NAME, "--html", "page.html")

    page, asked, errors = browser.new_page(offline=True), [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.goto((tmp_path / "page.html").as_uri())

    def column(number):
        cells = page.locator(f"#predictions tbody td:nth-child({number}) > .text")
        return cells.all_text_contents()

    assert column(5)[:3] == ["c", MARKUP, "雨0"]  # by the added score, worst first
    page.select_option("#score", "loss")
    assert column(5)[:2] == [MARKUP, "c"]
    page.select_option("#order", "change")
    assert column(3)[:2] == ["lost", "雨0"]
    page.click("#next")
    assert page.text_content("#range") == "51–60 of 60"
    assert column(3)[-2:] == [f"{MARKUP}!", "gained"]
    page.check("#reverse")
    assert column(4)[0] == "a"
    page.fill("#search", "<SCRIPT>")
    assert column(2) == [f"input about {MARKUP}!"]

    assert page.title() == f"lit_sft: base, {NAME}"
    assert page.locator("#summary thead th").all_text_contents() == ["base", NAME]
    assert (page.locator("script").count(), page.locator("img, b").count()) == (2, 0)
    assert (asked, errors) == ([page.url], [])
