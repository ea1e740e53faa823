"""The page, in a real browser. PLAYGROUND_SHOTS names a folder for screenshots."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.models import T5

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser, request):
    context = browser.new_context(
        http_credentials={"username": "", "password": "key"}, viewport={"width": 1300, "height": 720}
    )
    page, problems = context.new_page(), []

    def generate(served, prompt, **fields):
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda sent: sent.url.startswith(served.url) or problems.append(sent.url))
        page.goto(f"{served.url}/playground")
        page.fill("#prompt", prompt)
        for name, value in fields.items():
            page.fill(f"[name={name}], #{name}", str(value))
        page.click("#generate")
        return page

    yield generate
    if folder := os.environ.get("PLAYGROUND_SHOTS"):
        page.screenshot(path=f"{folder}/{request.node.name}.png")
    context.close()
    assert problems == []


def test_beams_stand_side_by_side_with_scores_and_sources(serve, real, visit):
    prompt = "translate English to German: The ferry leaves at noon, if the weather allows it."
    page = visit(serve(real(T5), api_key="key"), prompt, num_beams=3, top_k=5)
    expect(page.locator("#status")).to_contain_text("tokens in", timeout=60_000)
    beams = real(T5).llm.generate(prompt, num_beams=3, n=3)[0].outputs
    expect(page.locator(".text")).to_have_text([beam.text for beam in beams])
    expect(page.locator("h2")).to_contain_text([f"score {beam.score:.4f}" for beam in beams])
    assert len({card.bounding_box()["y"] for card in page.locator("article").all()}) == 1
    assert (
        len(
            set(
                page.locator(".tokens span").evaluate_all(
                    "spans => spans.map(s => getComputedStyle(s).backgroundColor)"
                )
            )
        )
        > 5
    )
    expect(page.locator("tr", has_text="num_beams").locator("td")).to_have_text(["num_beams", "3", "request"])
    expect(page.locator("#notices")).to_contain_text("top_k=5 (request) has no effect")
    expect(page.locator("tr", has_text="min_p")).to_be_hidden()
    page.check("#all")
    expect(page.locator("tr", has_text="min_p")).to_be_visible()
    page.uncheck("#all")


def test_a_models_markup_stays_text(serve, visit):
    markup = "<img src=x onerror=alert(1)><b>x</b>"
    page = visit(
        serve("gpt2"), "a", max_tokens=60, others=f'{{"structured_outputs": {{"choice": ["{markup}"]}}, "<i>y</i>": 1}}'
    )
    expect(page.locator(".text")).to_have_text(markup)
    expect(page.locator("#notices")).to_contain_text("<i>y</i>")
    assert page.locator("main img, main b, main i").count() == 0
    page.check("#chat")
    page.press("#prompt", "Control+Enter")
    expect(page.locator("#notices")).to_contain_text("the message is the prompt")
    expect(page.locator(".text")).to_have_text(markup)


def test_text_streams_until_stop_is_pressed(serve, visit):
    served = serve("t5", max_model_len=300_000, threads=1)
    page = visit(served, "a", max_tokens=200_000, others='{"ignore_eos": true}')
    expect(page.locator(".tokens span").nth(5)).to_be_attached()
    page.click("#stop")
    expect(page.locator("#status")).to_have_text("Stopped")
    served.wait_for(running=0)


def test_an_error_is_shown(serve, visit):
    page = visit(serve("gpt2"), "a", max_tokens=9999)
    expect(page.locator("#error")).to_contain_text("exceed the context of 256")
    expect(page.locator("#generate")).to_be_enabled()
