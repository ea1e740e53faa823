"""The page, in a real browser. PLAYGROUND_SHOTS names a folder for screenshots."""

import json
import os
import re
import shutil
from base64 import b64encode

import pytest
from playwright.sync_api import expect, sync_playwright

from samewise.frontend.speech.call import TranscriptionCall
from tests.support.http import ENDLESS
from tests.support.models import T5
from tests.support.speech import encoded, tones

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}"
BIG_SEED = 2**53 + 1


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="module")
def tab(browser):
    """One for all the tests, since a new one starts a process."""
    page = browser.new_page()
    page.problems, page.requests = [], []
    page.on("pageerror", lambda error: page.problems.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and page.problems.append(line.text))
    page.on("request", lambda sent: page.requests.append(sent))
    return page


@pytest.fixture
def visit(tab, request):
    def open_page(served, path="/playground"):
        tab.goto(served.url + path)
        expect(tab.locator("#model:not(:empty), #login:visible")).to_have_count(1)
        return tab

    tab.problems.clear()
    tab.requests.clear()
    tab.set_viewport_size({"width": 1300, "height": 720})
    yield open_page
    if folder := os.environ.get("PLAYGROUND_SHOTS"):
        tab.screenshot(path=f"{folder}/{request.node.name}.png")
    tab.unroute_all()
    assert tab.problems == []
    assert all(sent.url.startswith("http://127.0.0.1:") for sent in tab.requests)


@pytest.fixture
def chatty(serve):
    return serve("gpt2", chat_template=TEMPLATE, served_model_name="chatty")


@pytest.fixture
def endless(serve):
    return serve("t5", max_model_len=300_000, threads=1)


def start(page, prompt, **fields):
    for name, value in {**fields, "prompt": prompt}.items():
        page.fill(f"[name={name}], #{name}", json.dumps(value) if isinstance(value, dict) else str(value))
    page.press("#prompt", "Control+Enter")


def send(page, prompt, **fields):
    start(page, prompt, **fields)
    page.wait_for_selector("#stop:disabled")


def bodies(page):
    return [json.loads(sent.post_data) for sent in page.requests if sent.method == "POST"]


def source_of(page, name):
    return page.locator("tr", has=page.get_by_text(name, exact=True)).locator("td")


def test_a_chat_remembers_its_turns_until_a_new_one_begins(chatty, visit):
    page = visit(chatty)
    expect(page.locator("#prompt")).to_be_focused()
    page.fill("[name=max_tokens]", "4")
    page.fill("#system", "Be brief.")
    messages = [{"role": "system", "content": "Be brief."}]
    for text in ("one", "two"):
        page.type("#prompt", f"{text}\n")
        page.wait_for_selector("#stop:disabled")
        messages.append({"role": "user", "content": text})
        assert bodies(page)[-1]["messages"] == messages
        [result] = chatty.model.llm.chat(messages, chat_template=TEMPLATE, max_tokens=4)
        messages.append({"role": "assistant", "content": result.outputs[0].text})
    assert page.locator(".message, .text").all_text_contents() == [each["content"] for each in messages[1:]]

    send(page, "refused", max_tokens=9999)
    expect(page.locator("#prompt")).to_have_value("refused")
    page.fill("#prompt", "")
    page.click("#take-back")
    expect(page.locator("#prompt")).to_have_value("two")
    send(page, "two", max_tokens=4)
    assert bodies(page)[-1]["messages"] == messages[:4]
    page.click("#new-chat")
    send(page, "red")
    assert bodies(page)[-1]["messages"] == [messages[0], {"role": "user", "content": "red"}]
    expect(page.locator(".message")).to_have_text(["red"])
    page.uncheck("#chat")
    send(page, "red")
    expect(page.locator("#result .notices")).to_contain_text("The system message was not sent")


def test_a_visitor_without_the_key_is_asked_for_it(serve, visit):
    served = serve("gpt2", api_key="sésame")
    page = visit(served, "/")
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type("no\n")
    expect(page.locator("#key-error")).to_have_text("The server refused that API key.")
    page.keyboard.type("sésame\n")
    expect(page.locator("#prompt")).to_be_focused()
    page.reload()
    expect(page.locator("#model")).to_have_text("m")
    send(page, "a", max_tokens=3)
    assert page.locator(".text").text_content() == served.model.llm.generate("a", max_tokens=3)[0].outputs[0].text
    assert page.requests[-1].headers["authorization"].startswith("Bearer ")
    assert [served.call(path, {}, Accept="text/html").status for path in ("/", "/playground")] == [401, 401]


def test_only_a_browser_gets_the_page_at_the_root(chatty):
    probe, browser = chatty.call("/", Accept="*/*"), chatty.call("/", Accept="text/html,*/*")
    assert (probe.status, probe.text, browser.status, browser.text) == (200, "", 200, chatty.call("/playground").text)
    assert "default-src 'self'" in browser.headers["content-security-policy"]
    assert chatty.call("/playground/../middleware.py").status == 404


def test_it_works_behind_a_prefix_and_follows_a_server_that_is_started_again(serve, chatty, visit, tab):
    upstream = [serve("gpt2")]
    url = upstream[0].url

    def proxy(route):
        if not upstream:
            return route.abort()
        assert route.request.url.startswith(f"{url}/team/")
        path = route.request.url.removeprefix(f"{url}/team")
        reply = upstream[0].call(path, route.request.post_data)
        return route.fulfill(status=reply.status, body=reply.text, content_type=reply.headers["content-type"])

    page = visit(upstream[0], "/playground/")
    assert (page.url, upstream[0].call("/playground/").headers["location"]) == (f"{url}/playground", "../playground")
    tab.route("**/*", proxy)
    visit(upstream[0], "/team/playground")
    expect(page.locator("#chat")).not_to_be_checked()
    upstream.clear()
    send(page, "a", max_tokens=2)
    expect(page.locator("#error")).to_contain_text("Cannot reach the server at 127.0.0.1")
    expect(page.locator("#model")).to_have_text("not connected")
    upstream.append(chatty)
    send(page, "a")
    expect(page.locator("#model")).to_have_text("chatty")
    expect(page.locator("#result h2")).to_contain_text("chatty")


def test_the_request_is_what_was_typed(serve, visit):
    page = visit(serve("gpt2"))
    send(page, "a", seed=BIG_SEED, temperature=".5", max_tokens=" 03", others={"stop": ['",}'], "max_tokens": 3})
    typed = {"prompt": "a", "seed": BIG_SEED, "temperature": 0.5, "max_tokens": 3, "stop": ['",}']}
    assert bodies(page) == [typed | {"stream": True, "explain": True, "logprobs": 0}]
    expect(page.locator(".seed")).to_have_text(str(BIG_SEED))
    expect(source_of(page, "seed")).to_have_text(["seed", str(BIG_SEED), "request"])
    expect(source_of(page, "logprobs")).to_have_text(["logprobs", "0", "this page"])
    others = {"seed": BIG_SEED + 2, "logprobs": 2, "stream": False}
    send(page, "a", seed="", temperature="", num_beams=2, others=others)
    assert bodies(page)[1] == {"prompt": "a", "max_tokens": 3, "num_beams": 2, "explain": True, **others}
    expect(source_of(page, "logprobs")).to_have_text(["logprobs", "2", "request"])
    expect(page.locator(".text")).to_have_count(1)


def test_beams_stand_side_by_side_with_scores_and_sources(serve, real, visit):
    prompt = "translate English to German: The ferry leaves at noon, if the weather allows it."
    page = visit(serve(real(T5)))
    send(page, prompt, num_beams=3, n=3, top_k=5)
    expect(page.locator("#status")).to_contain_text("tokens in")
    beams = real(T5).llm.generate(prompt, num_beams=3, n=3)[0].outputs
    expect(page.locator(".text")).to_have_text([beam.text for beam in beams])
    expect(page.locator("h2")).to_contain_text([f"score {beam.score:.4f}" for beam in beams])
    assert len({card.bounding_box()["y"] for card in page.locator("article").all()}) == 1
    colours = page.locator(".tokens span").evaluate_all("spans => spans.map(s => getComputedStyle(s).backgroundColor)")
    assert len(set(colours)) > 5
    expect(source_of(page, "num_beams")).to_have_text(["num_beams", "3", "request"])
    expect(page.locator(".notices")).to_contain_text("top_k=5 (request) has no effect")
    expect(page.locator("tr", has_text="min_p")).to_be_hidden()
    page.check(".all")
    expect(page.locator("tr", has_text="min_p")).to_be_visible()

    page.set_viewport_size({"width": 360, "height": 720})
    overflowing = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
    assert page.locator("html, #settings label, article").evaluate_all(overflowing) == 0
    assert len({label.bounding_box()["height"] for label in page.locator("#settings label:has(> [name])").all()}) == 1


@pytest.mark.parametrize("scheme", ["dark", "light"])
def test_the_legend_runs_from_a_sure_tokens_colour_to_an_unlikely_ones(serve, visit, scheme):
    page = visit(serve("gpt2"))
    page.emulate_media(color_scheme=scheme)
    send(page, "a", max_tokens=1)
    colour_at = """(token, doubt) => {
        token.style.setProperty("--doubt", doubt);
        return getComputedStyle(token).backgroundColor;
    }"""
    sure, unlikely = (channels(page.locator(".tokens span").evaluate(colour_at, doubt)) for doubt in (0, 1))
    gradient = page.locator(".scale").evaluate("scale => getComputedStyle(scale).backgroundImage")
    left, right = map(channels, re.findall(r"rgba?\(.*?\)", gradient))
    expect(page.locator(".legend")).to_have_text("likely unlikely")
    assert ("to right" in gradient, left[3], right) == (True, sure[3], unlikely)


def channels(colour):
    """From 0 to 255, and the opacity if it is not 1. A mixed colour is written from 0 to 1."""
    numbers = list(map(float, re.findall(r"[\d.]+", colour)))
    return [round(number * (255 if colour.startswith("color") else 1)) for number in numbers[:3]] + numbers[3:]


def test_a_models_markup_stays_text_and_its_characters_stay_whole(serve, visit):
    markup, characters = "<img src=x onerror=alert(1)><b>x</b>", ["港", "船", "👩\u200d🔧", "🇩🇪"]
    text = markup + "".join(characters)
    page = visit(serve("gpt2"))
    for place in ("#result", "#transcript"):
        page.set_checked("#chat", place == "#transcript")
        send(page, "a", max_tokens=99, others={"structured_outputs": {"choice": [text]}, "<i>y</i>": 1})
        expect(page.locator(f"{place} .text")).to_have_text(text)
        expect(page.locator(f"{place} .notices")).to_contain_text("<i>y</i>")
        tokens = page.locator(f"{place} .tokens span").all_text_contents()
        assert "".join(tokens).startswith(text)
        assert [token for token in tokens if not token.isascii()] == characters
    expect(page.locator("#transcript .notices")).to_contain_text("the message is the prompt")
    assert page.locator("main img, main b, main i").count() == 0


def test_text_streams_until_stop_is_pressed_and_its_seed_gives_it_again(endless, visit):
    page = visit(endless)
    start(page, "a", temperature=50, max_tokens=ENDLESS["max_tokens"], others={"ignore_eos": True})
    page.wait_for_selector(".tokens span:nth-child(8)")
    page.click("#stop")
    expect(page.locator("#status")).to_have_text("Stopped")
    endless.wait_for(running=0)
    stopped = page.locator(".tokens span").all_text_contents()
    page.get_by_text("Use this seed").click()
    send(page, "a", max_tokens=6)
    again = page.locator(".tokens span").all_text_contents()
    assert again[:4] == stopped[:4] != []


def test_an_error_names_its_field(serve, visit):
    page = visit(serve("gpt2"))
    for prompt, fields, field, words in [
        ("", {}, "#prompt", "The prompt is empty"),
        ("a", {"top_p": "0,5"}, "[name=top_p]", 'top_p is "0,5", but must be a number'),
        ("a", {"top_p": 7}, "[name=top_p]", "top_p is 7, but must be"),
        ("a", {"top_p": 1, "others": {"top_p": 0.5}}, "#others", "top_p is 1 in its field, and 0.5 in"),
        ("a", {"others": '{"n": 1, "n": 2}'}, "#others", "n is 1 earlier in"),
        ("a", {"others": "{stop: 1}"}, "#others", '"Other settings" is not valid JSON'),
        ("a", {"others": "[1]"}, "#others", "is not a JSON object"),
        ("a", {"others": {"prompt": "b"}}, "#others", "Remove prompt"),
    ]:
        send(page, prompt, **fields)
        expect(page.locator("#error")).to_contain_text(words)
        expect(page.locator(f"{field}[aria-invalid]")).to_be_focused()
    assert [body["top_p"] for body in bodies(page)] == [7]
    send(page, "a", others="", max_tokens=9999)
    expect(page.locator("#error")).to_contain_text("256")
    expect(page.locator("#generate")).to_be_enabled()


def transcribe(page, recording=None, name="a.wav"):
    if recording is not None:
        page.set_input_files("#file", {"name": name, "mimeType": "audio/wav", "buffer": recording})
    page.get_by_role("button", name="Transcribe").click()
    page.wait_for_selector("#stop:disabled")


def test_a_whisper_takes_a_file(serve, whisper, visit):
    served, recording = serve(whisper(), max_upload_bytes=200_000), encoded(tones(2.5))
    page = visit(served)
    expect(page.locator("#chat")).to_be_hidden()
    for content, words in ((None, "no recording"), (bytes(200_001), "--max-upload-bytes"), (b"a" * 99, "is not a rec")):
        transcribe(page, content)
        expect(page.locator("#error")).to_contain_text(words)

    page.select_option("#language", label="German")
    page.select_option("#task", label="Translate to English")
    page.select_option("#timestamps", label="Words")
    page.fill("#prompt", "one fish")
    page.fill("[name=num_beams]", "2")
    page.fill("#others", '{"suppress_tokens": [5, 6], "prompt_condition_type": "first-segment"}')
    transcribe(page, recording, "<img src=x>.wav")
    settings = {"language": "de", "task": "translate", "prompt": "one fish", "num_beams": 2, "suppress_tokens": [5, 6]}
    [result] = served.model.llm.transcribe(recording, return_timestamps="word", **settings)
    assert page.locator(".text").text_content() == result.text.lstrip()
    expect(page.locator("#result h2")).to_have_text("<img src=x>.wav · German · 0:02.50")
    assert page.locator(".segments td:first-child").all_text_contents() == [
        f"0:{each.start:05.2f}" for each in result.segments
    ]
    expect(page.locator(".words tbody tr")).to_have_count(len(result.words))
    expect(page.locator(".notices")).to_contain_text("their times are rough")
    assert source_of(page, "logprobs").all_text_contents() == ["logprobs", "0", "this page"]
    expect(page.locator("#error, #result img")).to_be_hidden()


def test_a_dropped_file_streams_its_text_until_it_is_stopped(serve, whisper, visit, monkeypatch):
    served, recording = serve(whisper(), max_upload_bytes=200_000), encoded(tones(2.5))
    # The second window never comes.
    monkeypatch.setattr(TranscriptionCall, "is_over", False)
    submit = TranscriptionCall._submit_window
    monkeypatch.setattr(TranscriptionCall, "_submit_window", lambda call, at: [] if call._keys else submit(call, at))
    page = visit(served)
    make = (
        "bytes => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(bytes)], 'b.wav')); return d }"
    )
    dropped = page.evaluate_handle(
        f"text => ({make})([...atob(text)].map(c => c.charCodeAt()))", b64encode(recording).decode()
    )
    page.dispatch_event("#drop-zone", "drop", {"dataTransfer": dropped})
    page.select_option("#timestamps", label="None")
    page.click("#generate")
    expect(page.locator("#result h2")).to_have_text(re.compile(r"b\.wav · 0:0\d\.\d\d of 0:02\.50"))
    page.keyboard.press("Escape")
    expect(page.locator("#result h2")).to_have_text("b.wav · stopped")
    expect(page.locator(".segments")).to_be_hidden()
    assert page.locator(".text").text_content() == next(served.model.llm.transcribe_stream(recording)).text.lstrip()
