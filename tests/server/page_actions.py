"""What a person does on the page, and ways to choose what the model says there."""

import json
import mimetypes

from tests.server.browser import expect


def steer(page, **fields):
    """Adds fields to the page's requests, so that a random model says something known. Returns them."""
    requests = []

    def amend(route):
        requests.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(requests[-1] | fields))

    page.route("**/v1/chat/completions", amend)
    return requests


def dictate(page):
    """Puts the test in the server's place. Returns a function that streams one delta, or with none ends."""
    page.evaluate("""() => {
        const real = fetch;
        window.fetch = async (path, options) => path.endsWith("completions")
            ? new Response(new ReadableStream({ start: (stream) => (window.stream = stream) }))
            : real(path, options);
    }""")

    def send(**delta):
        data = json.dumps({"choices": [{"delta": delta}]}) if delta else "[DONE]"
        page.evaluate("text => stream.enqueue(new TextEncoder().encode(text))", f"data: {data}\n\n")

    return send


def upload(page, data, name="photo.png"):
    before = page.locator(".attachment").count()
    with page.expect_file_chooser() as chooser:
        page.get_by_label("Add images").click()
    chooser.value.set_files({"name": name, "mimeType": mimetypes.guess_type(name)[0], "buffer": data})
    expect(page.locator(".attachment")).to_have_count(before + 1)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def configure(page, values):
    page.get_by_role("button", name="Settings").click()
    for label, value in values.items():
        field = page.get_by_label(label)
        (field.select_option if label in ("Image detail", "Thinking") else field.fill)(value)
    page.get_by_role("button", name="Done").click()


def answers(page, count):
    expect(page.locator('.exchange[aria-busy="false"]')).to_have_count(count)
    return page.locator(".answer").all_text_contents()
