import json
from pathlib import Path

from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import picture, run

PATTERN = "[a-z]{10}"


def arguments(source="in", *more, prompt="Look.", output="out.jsonl", model=None, pattern=PATTERN):
    model = model or tiny_checkpoint("llava")
    return [
        *("batch", source, "--output", output, "--model", model, "--dtype", "float32"),
        *(["--prompt", prompt] if prompt else []),
        *(["--regex", pattern] if pattern else []),
        *more,
    ]


def batch(*given, **named):
    return run(*arguments(*given, **named))


def make_images(*names):
    for number, name in enumerate(names):
        path = Path("in", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(number).save(path, "PNG")


def lines(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def column(name, path="out.jsonl"):
    return [line.get(name) for line in lines(path)]


def keep_lines(*indices):
    raw = Path("out.jsonl").read_bytes().splitlines(keepends=True)
    Path("out.jsonl").write_bytes(b"".join(raw[index] for index in indices))
