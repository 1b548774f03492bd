"""The page, in a real browser."""

import json
import os
import re
import shutil

import pytest

from tests.server.harness import KEY, data_url, is_idle, picture, wait_until

browsers = pytest.importorskip("playwright.sync_api")
expect, sync_playwright = browsers.expect, browsers.sync_playwright

MARKUP = "<img src=x onerror=document.title='ran'><b>bold</b>"
FLAGS = [
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # the browser can reach nothing else
]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("Chromium is not on PATH. On Debian: apt-get install chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def page(browser, http):
    opened = browser.new_page()
    faults = []
    opened.on("pageerror", lambda error: faults.append(error))
    opened.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    opened.goto(str(http.base_url))
    expect(opened.locator("#model")).to_have_text("tiny")
    yield opened
    opened.close()
    assert faults == []


def steer(page, **fields):
    """Adds fields to the page's requests, so that a random model says something known. Returns them."""
    requests = []

    def amend(route):
        requests.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(requests[-1] | fields))

    page.route("**/v1/chat/completions", amend)
    return requests


def upload(page, data, name="photo.png"):
    with page.expect_file_chooser() as chooser:
        page.get_by_label("Add images").click()
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})
    expect(page.locator(".attachment")).to_have_count(1)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def answers(page, count):
    expect(page.locator('.exchange[aria-busy="false"]')).to_have_count(count)
    return page.locator(".answer").all_text_contents()


def test_an_uploaded_image_gets_the_models_answer_and_stays_in_the_history(page, model):
    requests = steer(page, regex="[a-z]{60}")
    upload(page, picture())
    say(page, "What is this?")
    assert answers(page, 1) == [model.generate("What is this?", [picture()], regex="[a-z]{60}").text]
    expect(page.locator('[data-figure="first"]')).to_have_text(re.compile(r"[\d.]+ m?s to first token"))
    expect(page.locator('[data-figure="tokens"]')).to_have_text(re.compile(r"\d+ tokens"))

    say(page, "And?")
    first, _ = answers(page, 2)
    question, reply, _ = requests[1]["messages"]
    assert (question["content"][0]["image_url"]["url"], reply["content"]) == (data_url(picture()), first)
    expect(page.locator('[data-figure="cached"]').last).to_be_visible()
    page.get_by_label("New chat").click()
    say(page, "Again")
    answers(page, 1)
    assert len(requests[2]["messages"]) == 1


def test_an_answer_streams_and_stop_ends_it(page, http, model):
    steer(page, ignore_eos=True, max_tokens=4000)
    before = model.stats().generated_tokens
    say(page, "Go on")
    expect(page.locator('[data-figure="rate"]')).to_have_text(re.compile(r"[\d.]+ tok/s"))
    page.get_by_label("Stop", exact=True).click()
    assert answers(page, 1)[0]
    expect(page.locator('[data-figure="ending"]')).to_have_text("stopped")
    wait_until(lambda: is_idle(http))
    assert model.stats().generated_tokens - before < 4000


def test_answers_questions_and_file_names_stay_text(page):
    steer(page, choices=[MARKUP])
    upload(page, picture(kind="TIFF"), f"{MARKUP}.tif")  # a browser cannot draw it, and shows its name
    say(page, MARKUP)
    assert answers(page, 1) == [MARKUP]
    expect(page.locator(".question p")).to_have_text(MARKUP)
    expect(page.locator(".file-name")).to_have_text(f"{MARKUP}.tif")
    assert (page.locator("#turns img").count(), page.title()) == (0, "fastlook")


def test_a_refused_question_is_explained_and_kept(page):
    upload(page, b"not a picture")
    say(page, "What is this?")
    expect(page.locator("#notice")).to_contain_text("image")
    expect(page.get_by_label("Message")).to_have_value("What is this?")
    expect(page.locator(".exchange")).to_have_count(0)
    page.get_by_label("Remove photo.png").click()
    expect(page.locator(".attachment")).to_have_count(0)


def test_images_can_be_dropped_and_pasted(page):
    script = """bytes => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
        document.dispatchEvent(new DragEvent("drop", { dataTransfer: data }));
        document.dispatchEvent(new ClipboardEvent("paste", { clipboardData: data }));
    }"""
    page.evaluate(script, list(picture()))
    expect(page.locator(".attachment img")).to_have_count(2)
    expect(page.locator(".attachment img").last).to_have_attribute("src", data_url(picture()))


def test_the_camera_loops_over_new_frames_and_takes_a_photo(page):
    requests = steer(page, choices=["A green field."])
    page.get_by_label("Use the camera").click()
    page.get_by_role("button", name="Go live").click()
    expect(page.locator("#caption")).to_have_text("A green field.")
    while len(requests) < 2:
        page.wait_for_event("requestfinished")
    assert len({request["messages"][0]["content"][0]["image_url"]["url"] for request in requests}) > 1
    track = page.evaluate_handle("document.getElementById('video').srcObject.getTracks()[0]")
    page.get_by_role("button", name="Take photo").click()
    expect(page.locator(".attachment img")).to_have_attribute("src", re.compile("^data:image/jpeg"))
    expect(page.locator("#live")).to_have_attribute("aria-pressed", "false")
    assert track.evaluate("track => track.readyState") == "ended"


def test_the_page_asks_for_the_key_and_fits_a_dark_phone(browser, server):
    phone = browser.new_page(viewport={"width": 340, "height": 640}, color_scheme="dark", is_mobile=True)
    steer(phone, choices=["w" * 150])
    phone.goto(server.url)
    for key in ("wrong", KEY):
        phone.get_by_label("API key").fill(key)
        phone.get_by_role("button", name="Continue").click()
        expect(phone.locator("#model.ready" if key == KEY else "#wrong-key")).to_be_visible()
    upload(phone, picture(size=(900, 100)))
    phone.get_by_label("Send").click()
    assert answers(phone, 1) == ["w" * 150]
    assert phone.evaluate("[...document.querySelectorAll('html, main')].every(e => e.scrollWidth <= 340)")
    background = phone.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", background))) < 40
    phone.close()
