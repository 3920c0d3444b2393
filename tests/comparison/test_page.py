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


LONG = "The harbour was closed, and the ferries stayed in port. 港口关闭，渡轮停航。\n" * 8
PATH = 'C:\\logs\\"new" file.txt'
CALL = {"id": "1", "type": "function", "function": {"name": "read", "arguments": {"path": PATH}}}


@pytest.fixture
def dialogues(write_results, compare, browser, tmp_path):
    """Opens the page of so many results, each with long answers to some dialogues."""

    def fields(index):
        messages = [
            {"role": "user", "content": f"Question {index}:\r\nwhat happened at the harbour?"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": LONG, "tool_call_id": "1"},
            {"role": "assistant", "content": f"Answer {index}"},
        ]
        if index == 1:
            return {"input": "Answer 1", "output": "Answer 1", "cut_off": True}
        return {"input": "", "messages": messages, "reasoning": f"I wonder about case {index}."}

    def open_page(count, width, records=24):
        names = [f"run-{number}" for number in range(count)]
        for name in names:
            pairs = [
                (f"{name}: {LONG if n < 24 else n}" * (n != 2), f"Answer {n}")
                for n in range(records)
            ]
            write_results(name, pairs, fields=fields)
        compare(*names, "--html", "page.html")
        page = browser.new_page(offline=True, viewport={"width": width, "height": 800})
        page.on("pageerror", lambda error: pytest.fail(str(error)))
        page.goto((tmp_path / "page.html").as_uri())
        page.select_option("#order", "place")
        return page

    return open_page


@pytest.mark.parametrize(("count", "width"), [(4, 1280), (2, 700), (4, 700)])
def test_every_result_can_be_read_and_keeps_its_name_in_view(dialogues, count, width, tmp_path):
    page = dialogues(count, width)
    row = page.locator("#predictions tbody tr").nth(20)
    row.evaluate("row => row.scrollIntoView({block: 'center'})")
    page.screenshot(path=tmp_path / f"{count}-{width}.png")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for number, cell in enumerate(row.locator(".answer").all()):
        box = cell.bounding_box()
        assert 150 < box["width"] <= width - box["x"]
        if width == 700:
            name = cell.evaluate("cell => getComputedStyle(cell, '::before').content")
            assert name == f'"run-{number}"'
        else:
            heading = page.locator("#predictions th", has_text=f"run-{number}").bounding_box()
            controls = page.locator("#controls").bounding_box()
            assert heading["y"] == pytest.approx(controls["y"] + controls["height"], abs=1)

    def hidden_height():
        text = row.locator(".answer > .text").first
        return text.evaluate("text => text.scrollHeight - text.clientHeight")

    assert hidden_height() > 0
    row.get_by_text("more").click()
    assert hidden_height() == 0


def test_dialogues_odd_answers_search_and_navigation(dialogues):
    page = dialogues(2, 1280, records=120)
    rows = page.locator("#predictions tbody tr")
    assert rows.nth(0).locator(".part").all_text_contents() == [
        "user Question 0:\nwhat happened at the harbour?",
        f"call of read path: {PATH}",
        f"tool {LONG}",
    ]
    assert rows.nth(1).locator(".part").all_text_contents() == ["input Answer 1"]
    flags = [rows.nth(number).locator(".flag").all_text_contents() for number in range(3)]
    assert flags == [[], ["cut off"] * 2, ["empty"] * 2]

    for wanted, found in [("ABOUT case 17.", "1–1 of 1"), (PATH, "1–50 of 119")]:
        page.fill("#search", wanted)
        assert page.text_content("#range") == found
        assert page.locator("mark").first.is_visible()
        assert page.locator("mark").first.text_content().lower() == wanted.lower()

    def is_at_the_top_of_the_list():
        return 0 < rows.first.bounding_box()["y"] < 200

    for act in (lambda: page.check("#reverse"), lambda: page.click("#next")):
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
        act()
        assert is_at_the_top_of_the_list()
    before = rows.first.text_content()
    page.goto("about:blank")
    page.go_back()
    assert (page.input_value("#search"), page.is_checked("#reverse")) == (PATH, True)
    assert (page.text_content("#range"), rows.first.text_content()) == ("51–100 of 119", before)


def test_a_classifier_gets_a_confusion_matrix(write_results, compare, browser, tmp_path):
    pairs = [("bug", "bug")] * 3 + [(MARKUP, "bug"), ("bug", "退款"), ("退款 ", "退款")]
    write_results("base", [("bug", reference) for _, reference in pairs], metrics="classification")
    write_results("tuned", pairs, metrics="classification")
    compare("base", "tuned", "--html", "page.html")
    page = browser.new_page(offline=True)
    page.goto((tmp_path / "page.html").as_uri())
    page.screenshot(path=tmp_path / "matrix.png", full_page=True)
    rows = page.locator(".matrix").last.locator("tr").all()
    assert [row.locator("th, td").all_text_contents() for row in rows] == [
        ["", "bug", "退款", "not a class"],
        ["bug", "3", "", "1"],
        ["退款", "1", "1", ""],
    ]
