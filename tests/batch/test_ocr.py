"""`fastlook ocr`: which files it writes, what they hold, and what is left after a failure."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import fastlook
from fastlook._batch import job, ocr, recipes
from fastlook._batch.results import ResultsFile
from tests.batch.jobs import PATTERN, lines, make_images
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import picture, run

RESULTS = f"md/{ocr.RESULTS_NAME}"


def convert(*arguments, pattern=PATTERN):
    model = ("--model", tiny_checkpoint("llava"), "--dtype", "float32", "--prompt", "Look.")
    return run("ocr", *arguments, "-o", "md", *model, "--regex", pattern)


def make_document(path, *numbers):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture(numbers[0]).save(path, save_all=True, append_images=list(map(picture, numbers[1:])))


def written():
    return {path.relative_to("md").as_posix(): path.read_text() for path in Path("md").rglob("*.md")}


def pages(name):
    return [page.strip() for page in re.split(r"<!-- page \d+ -->", written()[name])[1:]]


def test_documents_become_one_file_each_in_mirrored_folders(alone):
    make_images("a.png", "sub/b.png")
    make_document("in/sub/b.tif", *range(2, 13))
    make_document("other/c.pdf", 1, 2)
    Path("in/`<b>.pdf").write_text("junk")
    done = convert("in", "other/c.pdf", "in/../in/a.png")
    assert done.status == 3 and "15 of 16 pages read" in done.err
    assert written().keys() == {"in/a.md", "in/sub/b.png.md", "in/sub/b.tif.md", "other/c.md", "in/`<b>.md"}
    assert pages("in/sub/b.tif.md") == [alone(picture(number)).text for number in range(2, 13)]
    assert re.fullmatch(r"> \*\*Page 1 failed\.\*\* `[^`]+`", *pages("in/`<b>.md"))
    assert written()["in/`<b>.md"].count("<b>") == 1

    make_document("in/`<b>.pdf", 3, 4)  # a changed file is read again
    assert convert("in", "other/c.pdf").status == 0 and len(pages("in/`<b>.md")) == 2


@pytest.mark.parametrize("saved", range(4))
def test_a_job_that_dies_at_any_line_resumes(saved, monkeypatch, alone):
    make_document("in/a.tif", 1, 2)
    make_document("in/b.tif", 3, 4)
    texts = [alone(picture(number)).text for number in range(1, 5)]
    append, room = ResultsFile.append, iter(range(saved))

    def dying(self, line):
        if next(room, None) is None:
            raise OSError("dead")
        append(self, line)

    with monkeypatch.context() as patch:
        patch.setattr(ResultsFile, "append", dying)
        assert convert("in").status == 1
    assert all(len(pages(name)) == 2 for name in written())
    assert convert("in").status == 0
    assert pages("a.md") + pages("b.md") == texts == [line["text"] for line in lines(RESULTS)]


def test_the_users_own_text_is_never_replaced(monkeypatch):
    make_images("a.png", "b.png")
    Path("md").mkdir()
    Path("md/a.md").write_text("Notes")
    assert "md/a.md exists" in convert("in").err and written() == {"a.md": "Notes"}
    Path("md/a.md").unlink()
    assert convert("in").status == 0
    before = written()
    shutil.copytree("in", "namesakes")
    assert "was not written for namesakes/a.png" in convert("namesakes").err

    Path("md/a.md").write_text(corrected := before["a.md"] + "Corrected")
    Path("md/b.md").unlink()
    monkeypatch.delattr(job, "_answerer")
    assert convert("in").status == 0 and written() == before | {"a.md": corrected}


def test_a_looping_page_is_retried_with_other_sampling_and_then_reported(monkeypatch):
    make_document("in/a.tif", 1, 2, 3)
    monkeypatch.setattr("fastlook._engine.cycles._LEAST_SPAN", 32)
    begin, tries = fastlook.Model._begin, []

    def scripted(self, request):
        tries.append((page := request["images"][0].args[1], request["temperature"]))
        loops = page == 2 or (page == 1 and not request["temperature"])
        return begin(self, request | {"regex": "(ab){400}" if loops else f"page {page}"})

    with monkeypatch.context() as patch:
        patch.setattr(fastlook.Model, "_begin", scripted)
        done = convert("in")
    assert done.status == 3 and "looped or were cut off: 1" in done.err
    assert sorted(tries) == [(1, 0), (1, 0.3), (2, 0), (2, 0.3), (2, 0.7), (3, 0)]
    first, second, third = pages("a.md")
    assert (first, third) == ("page 1", "page 3") and second.startswith("ab\n\n> **Page 2 failed.**")
    assert convert("in").status == 3
    assert convert("in", "--retry-unfinished", "--top-k", 3).status == 0
    assert re.fullmatch(f"page 1,{PATTERN},page 3", ",".join(pages("a.md")))


def test_an_empty_table_is_retried_under_a_bias_and_then_reported(monkeypatch):
    make_images("a.png")
    begin, biases = fastlook.Model._begin, []
    monkeypatch.setattr(recipes, "recipe_for", lambda _: recipes.Recipe("", {}, table_ends=(7,)))
    monkeypatch.setattr(
        fastlook.Model,
        "_begin",
        lambda self, given: biases.append(given.get("logit_bias")) or begin(self, given),
    )
    assert [convert("in", pattern="<otsl><loc_1></otsl>").status for _ in range(2)] == [3, 3]
    assert biases == [None, {7: -4}, {7: -8}] and "left it empty" in pages("a.md")[0]


@pytest.mark.parametrize(
    ("config", "prompt"),
    [
        ({"model_type": "glm_ocr"}, "Text Recognition:"),
        ({"model_type": "paddleocr_vl"}, "OCR:"),
        ({"model_type": "mistral3", "architectures": ["LightOnOCRForConditionalGeneration"]}, ""),
        ({"model_type": "mistral3"}, "Transcribe this page as Markdown.*"),
    ],
)
def test_each_model_gets_its_prompt(config, prompt):
    shutil.copytree(tiny_checkpoint("llava"), "model")
    Path("model/config.json").write_text(json.dumps(config))
    recipe = recipes.recipe_for("model")
    assert re.fullmatch(prompt, recipe.prompt)
    assert recipe.to_markdown("```markdown\n# A\n```\n") == "# A"


def test_doctags_become_markdown(monkeypatch):
    pytest.importorskip("docling_core")
    place = "<loc_1><loc_1><loc_9><loc_9>"
    table = f"<otsl>{place}<ched>Item<ched>Cost<nl><fcel>Tea<fcel>3<nl></otsl>"
    tags = f"<doctag><section_header_level_1>{place}Menu</section_header_level_1>\n{table}</doctag>"
    markdown = recipes.doctags_converter()(tags)
    assert re.sub("[ -]", "", markdown) == "##Menu\n\n|Item|Cost|\n|||\n|Tea|3|"
    monkeypatch.setitem(sys.modules, "docling_core.types.doc.document", None)
    with pytest.raises(fastlook.LoadError, match=r"fastlook\[docling\]"):
        recipes.doctags_converter()
