"""A thinking model's results keep its thoughts, and still resume."""

import json
import shutil

from tests.prompt.support import tokenizer_with
from tests.prompt.test_thinking import OPENS, TAGS
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import picture, run


def test_thoughts_are_kept_beside_a_column_of_their_name_and_the_job_resumes(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("llava"), tmp_path / "model")
    tokenizer = tokenizer_with(**TAGS)
    tokenizer.chat_template = OPENS.replace("PLACEHOLDER", "<image>")
    tokenizer.save_pretrained(folder)
    picture(1).save(tmp_path / "a.png")
    manifest, results = tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    manifest.write_text('{"image": "a.png"}\n{"image": "a.png", "reasoning": "mine"}\n')
    command = ["batch", manifest, "-o", results, "--prompt", "?", "--model", folder, "--max-tokens", 4]
    command += ["--max-thinking-tokens", 2, "--logit-bias", f"{tokenizer.convert_tokens_to_ids('z')}=100"]

    assert run(*command).status == 0
    written = results.read_text()
    lines = [json.loads(line) for line in written.splitlines()]
    assert [(line["reasoning"], line["text"]) for line in lines] == [("zz", "z")] * 2
    assert lines[1]["fastlook"]["displaced"] == {"reasoning": "mine"}
    assert run(*command).status == 0 and results.read_text() == written
