"""The manual's examples run, with tiny checkpoints in folders that are named like the published ones."""

import json
import re
import shlex
import shutil
from contextlib import ExitStack

import pytest
import typer

import fastlook
from fastlook._cli.app import app
from tests.server.harness import serving
from tests.speech.tiny import with_codec
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import ROOT, run
from tests.video.clips import video_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:The model wrote the special token")

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands
NEEDS = "# needs "
ONLY_PARSED = ("serve", "bench")  # one never ends, and the other takes minutes
SOON_OVER = {"ocr": ("--regex", "page"), **dict.fromkeys(("ask", "batch", "eval"), ("--max-tokens", 4))}
SMALL = ("HuggingFaceTB/SmolVLM-500M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith("fastlook ")]


def with_short_answers(source, folder):
    shutil.copytree(source, folder)
    settings = folder / "generation_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"max_new_tokens": 4}))


@pytest.fixture(autouse=True)
def in_a_clone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shutil.copytree(ROOT / "examples", "examples")
    for name in (*SMALL, "ibm-granite/granite-docling-258M"):
        with_short_answers(tiny_checkpoint("llava"), tmp_path / name)
    with_short_answers(video_checkpoint("qwen3_vl"), tmp_path / "HuggingFaceTB/SmolVLM2-256M-Video-Instruct")


@pytest.fixture
def speech(page, tmp_path):
    if page.name == "speech.md":
        pytest.importorskip("torchaudio", reason="the codec needs the speech extra")
        shutil.copytree(with_codec(), tmp_path / "bosonai/higgs-audio-v2-generation-3B-base")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name)
def test_python_examples(page, speech):
    with ExitStack() as stack:
        model = stack.enter_context(fastlook.load())
        names = {"fastlook": fastlook, "model": model}
        for block in blocks(page, "python"):
            if ":8000" in block:
                url = str(stack.enter_context(serving(model)).base_url)
                block = re.sub(r"http://[\w.]+:8000", url, block)
            code = compile(block, page.name, "exec")
            if NEEDS not in block:
                exec(code, names)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda p: p.name)
def test_commands(page, speech):
    for line in commands(page):
        name, *arguments = shlex.split(line, comments=True)[1:]
        COMMANDS[name].make_context(name, list(arguments))
        if NEEDS not in line and name not in ONLY_PARSED:
            done = run(name, *arguments, *SOON_OVER.get(name, ()))
            assert done.status == 0, (line, done.err)


def test_links_lead_to_files_and_headings():
    for page in (*PAGES, ROOT / "CONTRIBUTING.md"):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.+)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page.name, path, anchor)
