"""The page, in a real browser."""

import re

import pytest

import fastlook
from tests.server.browser import browser as browser
from tests.server.browser import expect
from tests.server.harness import KEY, data_url, document, events, is_idle, picture, serving, wait_until
from tests.server.page_actions import answers, configure, dictate, say, steer, upload

HUGE_GIF = b"GIF89a\xff\xff\xff\xff\0\0\0,\0\0\0\0\xff\xff\xff\xff\0\2\0;"
MARKUP = "<img src=x onerror=document.title='ran'><b>bold</b>"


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
    page.get_by_role("button", name="Stop").click()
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


def test_a_broken_file_among_good_ones_is_named_and_the_question_is_kept(page):
    steer(page, choices=["Fine"])
    configure(page, {"System prompt": "Be brief."})  # so that it is not in the first message
    upload(page, picture(1), "good.png")
    notice = page.locator("#notice")
    for name, data, words in [
        ("cut.png", picture()[:200], "cut.png is a cut-short or damaged PNG."),
        ("notes.png", b"not a picture", "notes.png is not an image in a known format."),
        ("huge.gif", HUGE_GIF, "huge.gif is too large for this server. Send a smaller copy."),
        ("book.pdf", document(70), "book.pdf has 70 pages. A chat holds at most 64 pictures and pages."),
    ]:
        upload(page, data, name)
        say(page, "What is this?")
        expect(notice).to_have_text(re.compile(f"^{re.escape(words)}[^_]*$"))
        expect(page.get_by_label("Message")).to_have_value("What is this?")
        expect(page.locator(".exchange")).to_have_count(0)
        page.locator(".faulty").get_by_label(f"Remove {name}").click()
        expect(notice).to_be_hidden()
    page.get_by_label("Send").click()
    assert answers(page, 1) == ["Fine"]


def test_other_errors_name_no_flag_or_field(page, model):
    notice = page.locator("#notice")
    say(page, "Too long. " * 3000)
    expect(notice).to_have_text("This chat is too long for the model. Send less, or start a new chat.")
    steer(page, temperature=-1)
    say(page, "Hello")
    expect(notice).to_have_text(re.compile(r"^Temperature must be .* Change it in Settings\.$"))
    for error, words in [
        ({"code": "queue_full", "message": "The queue of 256 answers is full."}, "The server is busy"),
        (
            {"param": "messages", "message": "messages: No memory. Lower max_batch. Wait."},
            "^No memory. Wait.$",
        ),
    ]:
        page.route("**/completions", lambda route, _, e=error: route.fulfill(status=400, json={"error": e}))
        say(page, "Hello")
        expect(notice).to_have_text(re.compile(words))
    page.unroute_all()
    with serving(model, max_body_bytes=1000) as small:
        page.goto(str(small.base_url))
        upload(page, picture(size=(600, 600)))
        say(page, "Hello")
        expect(notice).to_contain_text("This chat is too large for the server.")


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

    def enter_a_wrong_key_and_the_right_one():
        for key in ("wrong", KEY):
            phone.get_by_label("API key").fill(key)
            phone.get_by_role("button", name="Continue").click()
            expect(phone.locator("#model.ready" if key == KEY else "#wrong-key")).to_be_visible()

    enter_a_wrong_key_and_the_right_one()
    upload(phone, picture(size=(900, 100)))
    phone.evaluate("sessionStorage.clear()")  # as if the key had changed: the question waits for the new one
    phone.get_by_label("Send").click()
    enter_a_wrong_key_and_the_right_one()
    assert answers(phone, 1) == ["w" * 150]
    assert phone.evaluate("[...document.querySelectorAll('html, main')].every(e => e.scrollWidth <= 340)")
    background = phone.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", background))) < 40
    phone.close()


def test_a_new_detail_setting_reaches_pictures_that_were_already_sent(page):
    requests = steer(page, choices=["Yes"])
    upload(page, picture())
    for count, detail in enumerate(["auto", "low", "auto"], 1):
        configure(page, {"Image detail": detail})
        say(page, "Look")
        answers(page, count)
        assert requests[-1]["messages"][0]["content"][0]["image_url"]["detail"] == detail
    assert page.locator('[data-figure="detail"]').all_text_contents() == ["", "low detail", ""]


def test_double_clicks_send_once_and_stop_once_and_the_question_can_be_asked_again(page):
    held = []  # no answer comes to these, as during a long prefill
    page.route("**/v1/chat/completions", lambda route: held.append(route))
    upload(page, picture())
    page.get_by_label("Message").fill("Slow?")
    page.get_by_label("Send").dblclick(delay=30)
    expect(page.locator(".question p")).to_have_text("Slow?")
    with page.expect_event("requestfailed") as failed:
        page.get_by_role("button", name="Stop").dblclick(delay=30)
    assert failed.value.failure == "net::ERR_ABORTED"
    expect(page.get_by_label("Message")).to_have_value("Slow?")
    expect(page.locator("#notice")).to_be_hidden()

    (first,) = held
    first.abort()
    requests = steer(page, choices=["No"])
    page.keyboard.press("Enter")
    assert answers(page, 1) == ["No"]
    assert requests == [first.request.post_data_json]


def test_a_suggestion_keeps_typed_text_and_replaces_another_suggestion(page):
    steer(page, choices=["Done"])
    upload(page, picture())
    message = page.get_by_label("Message")
    message.fill("In French, please.")
    for idea in ("Describe this image.", "Read all the text."):
        page.get_by_role("button", name=idea).click()
        expect(message).to_have_value(f"In French, please.\n{idea}")
    message.clear()
    page.get_by_role("button", name="Read all the text.").click()
    expect(page.locator(".question p")).to_have_text("Read all the text.")


def test_text_that_is_pasted_with_a_picture_is_kept(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    copy = """([bytes, text]) => navigator.clipboard.write([new ClipboardItem({
        "image/png": new Blob([new Uint8Array(bytes)], { type: "image/png" }), "text/plain": text,
    })])"""
    page.get_by_label("Message").fill("See: ")
    # The second paste is made outside the box. The third is as from a file manager, with the file's path.
    for count, text in enumerate(["a chart", " of sales", "/pictures/image.png"], 1):
        page.evaluate(copy, [list(picture()), text])
        page.keyboard.press("Control+V")
        expect(page.locator(".attachment img")).to_have_count(count)
        page.get_by_label("Message").blur()
    expect(page.get_by_label("Message")).to_have_value("See: a chart of sales")


def test_the_end_is_followed_except_while_the_reader_is_above_it(page):
    send = dictate(page)
    say(page, "Count")
    scroller, to_end = page.locator("#scroller"), page.get_by_label("Go to the end")

    def grow(mark):
        """Whether the end is in view after thirty more lines."""
        send(content="line\n" * 30 + f"\n{mark}\n\n")
        expect(page.get_by_text(mark, exact=True)).to_be_attached()
        page.evaluate("new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
        return scroller.evaluate("e => e.scrollHeight - e.scrollTop - e.clientHeight < 2")

    def scroll(by):
        scroller.evaluate("(e, by) => new Promise((end) => (e.scrollBy(0, by), e.onscrollend = end))", by)

    assert grow("first") and grow("second")
    page.get_by_label("Message").fill("A next question\n" * 5)
    assert grow("while typing")
    scroll(-10)
    assert not grow("a nudge up")
    scroll(10_000)
    assert grow("back down")
    scroll(-400)
    assert not grow("up again")
    to_end.click()
    assert grow("by the button")
    expect(to_end).to_be_hidden()

    # A smooth scroll aims at the end as it was, and the answer has grown by the time it gets there.
    scroll(-400)
    chase = """async (e) => {
        const frame = () => new Promise(requestAnimationFrame);
        performance.now = () => 1e9; // one movement, however slow this machine is
        e.scrollBy(0, 200);
        await frame();
        document.querySelector(".figures").style.height = "500px";
        e.scrollBy(0, 200);
        await frame();
    }"""
    scroller.evaluate(chase)
    assert grow("after a chase")


def test_settings_outlive_a_reload(page):
    configure(
        page, {"System prompt": "Be brief.", "Temperature": "0.5", "Most tokens": "3", "Image detail": "low"}
    )
    page.reload()
    requests = steer(page)
    upload(page, picture())
    say(page, "Hello")
    answers(page, 1)
    system, question = requests[0]["messages"]
    assert (system["content"], question["content"][0]["image_url"]["detail"]) == ("Be brief.", "low")
    assert (requests[0]["temperature"], requests[0]["max_tokens"]) == (0.5, 3)


def test_an_answer_is_rendered_as_it_grows_and_can_be_seen_and_copied_as_written(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    pieces = ["A **bill**:\n\n| Item | Price |\n", "|---|--:|\n| Tea | 3", ".50 |"]
    send = dictate(page)
    say(page, "Read it")
    send(content=pieces[0])
    page.locator(".answer strong").select_text()
    for piece in pieces[1:]:
        send(content=piece)
    expect(page.get_by_role("cell")).to_have_text(["Tea", "3.50"])
    assert page.evaluate("String(getSelection())") == "bill"
    send()
    page.get_by_label("Show as written").click()
    assert answers(page, 1) == ["".join(pieces)]
    page.get_by_label("Copy the answer").click()
    assert page.evaluate("navigator.clipboard.readText()") == "".join(pieces)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


def test_thoughts_are_folded_away(page):
    send = dictate(page)
    say(page, "Why?")
    send(reasoning_content=f"Let me *see*. {MARKUP}")
    summary, thoughts = page.locator(".thoughts summary"), page.locator(".thoughts .prose")
    expect(summary).to_have_text("Thinking…")
    expect(thoughts).to_be_hidden()
    send(content="Because.")
    send()
    assert answers(page, 1) == ["Because."]
    expect(summary).to_have_text("Thoughts")
    summary.click()
    expect(thoughts).to_have_text(f"Let me see. {MARKUP}")
    expect(thoughts).to_be_visible()


def test_every_page_of_a_pdf_is_read_at_the_chosen_detail(page, model):
    requests = steer(page, regex="[a-z]{30}")
    assert "application/pdf" in page.locator("#files").get_attribute("accept")
    upload(page, document(3), "report.pdf")
    configure(page, {"Image detail": "low"})
    with page.expect_response("**/v1/chat/completions") as response:
        say(page, "Sum up.")
    parts = [{"type": "image", "image": sheet, "detail": "low"} for sheet in fastlook.read_pages(document(3))]
    expected = model.generate([{"role": "user", "content": [*parts, "Sum up."]}], regex="[a-z]{30}")
    assert answers(page, 1) == [expected.text]
    assert events(response.value.text())[-1]["usage"]["prompt_tokens"] == expected.prompt_tokens
    assert requests[0]["messages"][0]["content"][0]["file"]["filename"] == "report.pdf"
    expect(page.locator(".question .file-name")).to_have_text("report.pdf")


def test_the_header_follows_the_server_as_it_stops_and_returns(page):
    status = page.locator("#model")
    page.clock.install()
    page.reload()
    expect(status).to_have_text("tiny")

    def answer_with(handler, shown):
        page.unroute_all()
        page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "org/other"}]}))
        page.route(re.compile("/ready|/completions"), handler)
        wait_until(lambda: page.clock.run_for(3000) or status.text_content() == shown)

    answer_with(lambda route: route.abort(), "Not connected")
    say(page, "Anyone?")
    expect(page.locator("#notice")).to_have_text("The server cannot be reached.")
    loading = {"error": {"message": "", "code": "model_loading"}}
    answer_with(lambda route: route.fulfill(status=503, json=loading), "Loading the model…")
    expect(status).not_to_contain_class("ready")
    answer_with(lambda route: route.continue_(), "other")
    expect(status).to_contain_class("ready")
    expect(page.locator("#notice")).to_be_hidden()
    expect(page.get_by_label("Add images")).to_be_hidden()  # the new model reads only text
    expect(page.get_by_label("Message")).to_have_value("Anyone?")


def test_a_model_that_thinks_has_a_setting_for_it(page, thinker):
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("Thinking")).to_be_hidden()
    page.goto(thinker.url)
    fields = {"max_thinking_tokens": 6, "choices": ["Yes"]}
    requests = steer(page, **fields)
    say(page, "Hello")
    answers(page, 1)
    page.get_by_text("Thoughts").click()
    expect(page.locator(".thoughts .prose")).to_have_text(thinker.model.generate("Hello", **fields).reasoning)

    del fields["max_thinking_tokens"]
    later = steer(page, **fields)
    configure(page, {"Thinking": "off"})
    say(page, "Again")
    assert answers(page, 2) == ["Yes", "Yes"]
    expect(page.locator(".thoughts").last).to_be_hidden()
    assert "chat_template_kwargs" not in requests[0]
    assert later[0]["chat_template_kwargs"] == {"enable_thinking": False}
    assert later[0]["messages"][1] == {"role": "assistant", "content": "Yes"}
