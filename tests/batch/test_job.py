import json
import os
from pathlib import Path

import pytest

import fastlook
from tests.batch.jobs import batch, column, lines, make_images
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import picture


def test_a_folder_gives_a_line_for_each_image_and_page(alone):
    make_images("b.PNG", "sub/a.jpg", "unnamed", ".hidden/c.png", "._b.png")
    for name in ["scan.tif", "doc.pdf"]:
        picture(7).save(f"in/{name}", save_all=True, append_images=[picture(8)])
    Path("in/b.txt").write_text("a caption")
    Path("in/clip.mp4").write_text("a video")
    Path("in/sub/loop").symlink_to("..")
    result = batch()
    places = [("b.PNG", 1), ("doc.pdf", 1), ("doc.pdf", 2), ("scan.tif", 1), ("scan.tif", 2)]
    places += [("sub/a.jpg", 1), ("unnamed", 1)]
    assert [(line["image"], line["page"]) for line in lines()] == [(f"in/{a}", b) for a, b in places]
    for line in lines():
        answer = alone(fastlook.read_image(line["image"], page=line["page"]))
        assert (line["text"], line["finish_reason"]) == (answer.text, "stop")
        assert (line["prompt_tokens"], line["completion_tokens"]) == (
            answer.prompt_tokens,
            len(answer.token_ids),
        )
    assert len(set(column("text"))) >= 5  # or a mix-up would go unseen
    assert result.status == 0 and "not images: 1, such as in/clip.mp4" in result.err
    assert "7/7, 0 failed" in result.err and "images/s" in result.err and "left" in result.err


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("in/**/*.png", ["in/[a].png", "in/sub/c.png"]),
        ("in/*", ["in/[a].png", "in/b.jpg"]),
        ("in/[a].png", ["in/[a].png"]),
    ],
)
def test_globs_and_single_files(source, found):
    make_images("[a].png", "b.jpg", "sub/c.png")
    Path("in/b.txt").touch()
    assert batch(source).status == 0
    assert column("image") == found


def test_bad_files_get_error_lines_and_the_run_goes_on():
    make_images("a.png", "z.png")
    Path("in/empty.jpg").touch()
    Path("in/link.jpg").symlink_to("nowhere")
    Path("in/torn.pdf").write_bytes(b"%PDF-1.4 and no more")
    os.mkfifo("in/pipe.png")
    result = batch()
    assert result.status == 3 and "2 answered, 3 failed" in result.err
    assert [("text" in line, Path(line["image"]).name in line.get("error", "")) for line in lines()] == [
        (True, False),
        *[(False, True)] * 3,
        (True, False),
    ]


def test_a_manifests_columns_are_kept_even_where_they_collide(alone):
    make_images("a.png")
    Path("list.csv").write_text(
        "image,prompt,text,input_text,error,page\nin/a.png,Own.,t,i,e,9\nin/a.png,,u,j,,8\n,,v,k,,7\n"
    )
    assert batch("list.csv").status == 3
    first, second, third = lines()
    assert (first["prompt"], first["text"]) == ("Own.", alone("in/a.png", "Own.").text)
    assert "prompt" not in second and second["text"] == alone("in/a.png").text
    assert (first["input_input_text"], first["input_text"], first["input_error"]) == ("t", "i", "e")
    assert (first["page"], first["input_page"], "error" in first) == (1, "9", False)
    assert third["error"] == "Line 4 of list.csv names no image."


def test_odd_names_give_strict_utf8_and_resume():
    make_images(os.fsdecode(b"caf\xe9.png"), "caf\\xe9.png", "two\nlines\u2028.png")
    Path(os.fsdecode(b"in/\x1b[2J\xff.png")).touch()
    result = batch()
    assert "\x1b[2J" not in result.err
    assert column("image")[1:] == ["in/caf\\xe9.png", "in/caf\\xe9.png", "in/two\nlines\u2028.png"]
    assert lines()[2]["fastlook"]["source"] == "in/caf%E9.png"
    json.dumps(lines(), ensure_ascii=False).encode()  # raises on a lone surrogate
    assert "(4 from an earlier run)" in batch().err and len(lines()) == 4


def test_a_schema_adds_json_and_cut_off_json_is_an_error():
    make_images("a.png")
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    Path("schema.json").write_text(json.dumps(schema | {"additionalProperties": False}))
    assert batch("in", "--json-schema", "schema.json", pattern=None).status == 0
    (line,) = lines()
    assert line["json"] == json.loads(line["text"]) and isinstance(line["json"]["ok"], bool)

    for name, cut in [("object", "schema.json"), ("number", '{"type": "integer", "minimum": 100000}')]:
        assert batch("in", "--json-schema", cut, "--max-tokens", 2, pattern=None, output=name).status == 3
        (line,) = lines(name)
        assert "cut off after 2 tokens" in line["error"] and not {"json", "text"} & line.keys()


@pytest.mark.parametrize(
    ("given", "named", "cause"),
    [
        (["absent"], {}, "is not a folder, a file or a glob"),
        (["in/*.gif"], {}, "There are no images"),
        (["in/a.png", "in/a.png"], {}, "Put a glob in quotes"),
        (["in"], {"prompt": None}, "--prompt TEXT"),
        (["in", "--top-p", "7"], {}, "top_p must be"),
        (["in"], {"pattern": "("}, "regex"),
        (["in"], {"output": "in"}, "must be a plain file"),
        (["in", "--workers", "2"], {}, "--workers needs --ray"),
    ],
)
def test_a_fault_of_the_whole_job_stops_it_and_writes_nothing(given, named, cause):
    make_images("a.png")
    result = batch(*given, **named)
    assert result.status == 1 and cause in result.err.splitlines()[-1]
    assert not Path("out.jsonl").exists()


def test_a_text_model_is_refused():
    make_images("a.png")
    result = batch(model=tiny_checkpoint("llama"))
    assert result.status == 1 and "reads only text" in result.err


def test_a_dead_engine_is_not_blamed_on_the_images(monkeypatch):
    make_images("a.png", "b.png")
    generate_each = fastlook.Model.generate_each
    monkeypatch.setattr(
        fastlook.Model, "generate_each", lambda self, each: self.close() or generate_each(self, each)
    )
    assert batch().status == 1 and not Path("out.jsonl").exists()
