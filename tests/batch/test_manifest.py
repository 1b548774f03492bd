import unicodedata
from pathlib import Path

import pytest

from fastlook import FastlookWarning, InputError
from fastlook._batch.manifest import read_manifest

PLAIN = 'image,prompt,id\na.jpg,"Café, or; tea?",1\nb.jpg,,2\n'
JSONL = '{"image": "a.jpg", "prompt": "Café, or; tea?", "id": "1"}\n\n{"Image": "b.jpg", "id": "2"}'
ROWS = [("a.jpg", "Café, or; tea?", {"id": "1"}), ("b.jpg", None, {"id": "2"})]


def rows(content, encoding="utf-8", name="list.csv"):
    Path(name).write_bytes(content.encode(encoding))
    return [
        (row.parts[0].name if row.parts else None, row.prompt, row.columns) for row in read_manifest(name)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("content", [PLAIN, JSONL])
def test_encodings(content, encoding):
    assert rows(content, encoding) == ROWS


def test_a_legacy_encoding_is_read_with_a_warning():
    with pytest.warns(FastlookWarning, match="Windows-1252"):
        assert rows(PLAIN, "cp1252") == ROWS


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("image,prompt", " IMAGE , Prompt"),
        PLAIN.replace("image", "File Name"),
        PLAIN.replace("\n", ",,\n"),
        "Images of March,,\n,,\n\n" + PLAIN.replace("\nb", "\n,,\n\nb") + " , ,\n",
        "File,export 2024\n\n" + PLAIN,
        "Prompt,Describe the product\n" + PLAIN,
        PLAIN.replace("\nb", "\nimage,prompt,id\nb"),
        'sep=;\nimage;prompt;id\na.jpg;"Café, or; tea?";1\nb.jpg;;2',
        "id\timage\tprompt\n1\ta.jpg\tCafé, or; tea?\n2\tb.jpg\n",
    ],
)
def test_spreadsheet_habits(content):
    assert rows(content) == ROWS


def test_a_cell_that_reads_like_a_header_stays_data():
    assert rows("file,kind\na.jpg,image\n") == [("a.jpg", None, {"kind": "image"})]
    assert rows("Prompt,Describe it\nimage,sku\na.jpg,7\n") == [("a.jpg", None, {"sku": "7"})]


def test_unusual_cells_survive():
    assert rows('image,,n,n\na.jpg,x\0,"1\r\n2",' + "y" * 200_000) == [
        ("a.jpg", None, {"column_2": "x\0", "n": "1\n2", "n_4": "y" * 200_000})
    ]
    assert rows('{"image": "a", "n": [NaN, 1e999, 1.5]}') == [("a", None, {"n": [None, None, 1.5]})]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("a.jpg,Hello\n", "no header row"),
        ("Title\nimage,prompt\na.jpg,One, two\n", "line 3 has more cells"),
        ('image,prompt\na.jpg,"One\nb.jpg,Two\n', "line 2 is not valid CSV"),
        ("image,Image\n", "two columns are named"),
        ('{"image": "a"}\n{"image": \n', "line 2 is not JSON"),
        ('{"image": ["a", 2]}', "line 1: 'image' must be a path"),
        ("PK\x03\x04", "Save it as CSV"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place(content, cause):
    with pytest.raises(InputError, match=f"list.csv: .*{cause}"):
        rows(content)


def test_paths_start_at_the_manifest_however_they_are_written(tmp_path):
    (tmp_path / "data/sub").mkdir(parents=True)
    for name in ["a.jpg", "data/a.jpg", "here.jpg", "data/sub/é.jpg", "data/b c.jpg"]:
        Path(name).touch()
    written = ["a.jpg", "here.jpg", unicodedata.normalize("NFD", "sub\\é.jpg"), "~absent.jpg", "b\xa0c.jpg"]
    Path("data/list.csv").write_text("\n".join(["image", *written, "http://127.0.0.1/a"]), encoding="utf-8")
    found = ["data/a.jpg", "here.jpg", "data/sub/é.jpg", "data/~absent.jpg", "data/b c.jpg"]
    assert [row.contents[0] for row in read_manifest("data/list.csv")] == [
        *(str(tmp_path / name) for name in found),
        "http://127.0.0.1/a",
    ]


def test_an_oversized_cell_just_below_the_header_is_refused_with_its_line():
    with pytest.raises(InputError, match="line 2 is not valid CSV"):
        rows("image\n" + "a" * (2**24 + 1))
