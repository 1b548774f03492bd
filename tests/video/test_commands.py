"""Clips through the commands, the server and the page."""

import base64
import io
import json
from pathlib import Path

import pytest

from tests.server.browser import browser as browser
from tests.server.browser import expect
from tests.server.harness import serving
from tests.support.command import picture, run
from tests.video.clips import scenes, video_checkpoint

LETTERS = "[a-z]{12}"


def flags():
    return (
        "--model",
        video_checkpoint("qwen3_vl"),
        "--dtype",
        "float32",
        "--context",
        1024,
        "--regex",
        LETTERS,
    )


@pytest.fixture
def clip(tmp_path):
    (path := tmp_path / "my clip.MP4").write_bytes(scenes())
    return path


@pytest.fixture(scope="module")
def http(watcher):
    with serving(watcher) as client:
        yield client


def test_ask(watcher, clip, tmp_path):
    picture(1).save(photo := tmp_path / "a.png")
    expected = watcher.generate("Well?", photo, videos=clip, max_frames=2, regex=LETTERS).text
    assert run("ask", "Well?", clip, photo, "--max-frames", 2, *flags()).out.strip() == expected
    picture(1).save(gif := tmp_path / "a.gif", save_all=True, append_images=[picture(2)])
    expected = watcher.generate("Well?", videos=gif, regex=LETTERS).text
    assert run("ask", "Well?", "--video", gif, *flags()).out.strip() == expected
    assert "Video 'no.mp4' does not exist" in run("ask", "Well?", "no.mp4", "--model", "unread").err


def test_chat(watcher, clip, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"/video {clip}\nWell?\n"))
    assert run("chat", *flags()).out.strip() == watcher.generate("Well?", videos=clip, regex=LETTERS).text


def test_batch_takes_a_folders_clips_only_when_told(watcher, clip, tmp_path):
    picture(1).save(tmp_path / "a.png")
    (tmp_path / "cut.mov").write_bytes(scenes()[:3000])
    (tmp_path / "list.csv").write_text(f"video,prompt\n{clip.name},Well?\n")

    def batch(source, output, *more):
        done = run("batch", source, "-o", tmp_path / output, "--prompt", "Well?", *flags(), *more)
        lines = map(json.loads, (tmp_path / output).read_text().splitlines())
        return done.status, {Path(line["image"]).name: line.get("text") for line in lines}

    still = {"a.png": watcher.generate("Well?", picture(1), regex=LETTERS).text}
    watched = {clip.name: watcher.generate("Well?", videos=clip, regex=LETTERS).text}
    assert batch(tmp_path, "out.jsonl") == (0, still)
    assert batch(tmp_path, "out.jsonl", "--videos") == (3, still | watched | {"cut.mov": None})
    assert batch(clip, "one.jsonl") == batch(tmp_path / "list.csv", "listed.jsonl") == (0, watched)


def data_url(data):
    return f"data:video/mp4;base64,{base64.b64encode(data).decode()}"


def ask(http, url, *before, **fields):
    content = [*before, {"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": "Well?"}]
    body = {"messages": [{"role": "user", "content": content}], "regex": LETTERS, **fields}
    return http.post("/v1/chat/completions", json=body)


def test_the_server_answers_as_the_library_does(http, watcher):
    picture(1).save(photo := io.BytesIO(), "PNG")
    expected = watcher.generate("Well?", photo, videos=scenes(), fps=3, regex=LETTERS)
    image = {"type": "image_url", "image_url": data_url(photo.getvalue())}
    answered = ask(http, data_url(scenes()), image, fps=3, n=2).json()
    assert [choice["message"]["content"] for choice in answered["choices"]] == [expected.text] * 2
    assert answered["usage"]["prompt_tokens"] == expected.prompt_tokens


def test_the_server_guards_clips_as_it_does_pictures(http, clip):
    for url, code in (
        (str(clip), "invalid_image_url"),
        (clip.as_uri(), "invalid_image_url"),
        (f"{http.base_url}/clip.mp4", "image_urls_disabled"),
        (data_url(scenes()[:3000]), "invalid_video"),
        (data_url(str(clip).encode()), "invalid_video"),
    ):
        error = (response := ask(http, url)).json()["error"]
        assert (response.status_code, error["code"], error["param"]) == (400, code, "messages[0].content[0]")
    assert ask(http, data_url(scenes()), fps=-1).json()["error"]["param"] == "fps"
    assert ask(http, data_url(scenes()), stream=True).status_code == 200


def test_the_page_takes_a_dropped_clip(browser, http):
    page = browser.new_page()
    page.goto(str(http.base_url))
    expect(page.locator("#drop-zone")).to_contain_text("a video")
    drop = """bytes => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], "walk.mkv"));
        document.dispatchEvent(new DragEvent("drop", { dataTransfer: data }));
    }"""
    page.evaluate(drop, list(scenes(6)))
    expect(page.locator(".attachment")).to_contain_text("walk.mkv")
    with page.expect_response("**/v1/chat/completions") as sent:
        page.locator("#send").click()
    video, text = sent.value.request.post_data_json["messages"][0]["content"]
    assert video == {"type": "video_url", "video_url": {"url": data_url(scenes(6))}}
    assert text["text"] == "Describe this video." and sent.value.status == 200
    page.close()
