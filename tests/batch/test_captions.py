from pathlib import Path

from tests.batch.jobs import batch, column, make_images
from tests.support.command import picture


def captions():
    return {path.name: path.read_text() for path in Path("in").glob("*.txt") if path.is_file()}


def test_each_image_and_page_gets_its_own_caption():
    make_images("a.jpg", "a.png", "b.v2.png")
    picture(7).save("in/c.pdf", save_all=True, append_images=[picture(8)])
    result = batch("in", "--captions")
    names = ["a.jpg.txt", "a.png.txt", "b.v2.txt", "c.pdf.page1.txt", "c.pdf.page2.txt"]
    assert captions() == dict(zip(names, column("text"), strict=True))
    assert result.status == 0 and "would share a.txt" in result.err
    again = batch("in", "--captions")
    assert again.status == 0 and "exists" not in again.err


def test_a_caption_is_replaced_only_when_asked():
    make_images("a.png", "b.png")
    Path("in/a.txt").write_text("mine")
    assert "a.txt exists, so it is kept" in batch("in", "--captions").err
    first, second = column("text")
    assert captions() == {"a.txt": "mine", "b.txt": second}
    batch("in", "--overwrite-captions")
    assert captions() == {"a.txt": first, "b.txt": second}


def test_a_resumed_run_writes_the_captions_that_are_missing():
    make_images("a.png")
    Path("list.csv").write_text("image,prompt\nin/a.png,One\nin/a.png,Another one\nin/absent.png,\n")
    batch("list.csv")
    assert captions() == {}
    batch("list.csv", "--overwrite-captions")
    first, second, _ = column("text")
    assert captions() == {"a.txt": first} and first != second


def test_a_caption_that_cannot_be_written_fails_the_run_but_loses_no_answer():
    make_images("a.png", "b.png")
    Path("in/a.txt").mkdir()
    result = batch("in", "--overwrite-captions")
    assert result.status == 3 and "Cannot write" in result.err
    assert all(column("text")) and list(captions()) == ["b.txt"]


def test_a_caption_takes_the_place_of_no_other_caption():
    make_images("a.jpg", "a.png", "a.jpg.webp")
    batch("in", "--overwrite-captions")
    assert {path.name for path in Path("in").glob("*.txt")} == {"a.jpg.txt", "a.png.txt", "a.jpg.webp.txt"}


def test_a_caption_never_replaces_the_results():
    make_images("a.png")
    assert batch("in", "--overwrite-captions", output="in/a.txt").status == 3
    assert column("image", "in/a.txt") == ["in/a.png"]
