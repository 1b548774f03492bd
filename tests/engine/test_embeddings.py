"""Embeddings, against transformers' final states."""

import json
import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, processors

import fastlook
from fastlook import InputError
from fastlook._checkpoint.checkpoint import save_metadata
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._engine.model import load_checkpoint
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import random_image, reference_inputs, reference_model

TEXT = "The cat that sat there is rather thin, and that is all there is to say of it."


@torch.no_grad()
def final_states(family, **inputs):
    return reference_model(tiny_checkpoint(family)).model(**inputs).last_hidden_state[0].numpy()


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_the_last_token_after_an_instruction(family):
    image = random_image(90, 60)

    def expected(text, images, instruction="Represent the user's input."):
        parts = [{"type": "image"}] * len(images) + [{"type": "text", "text": text}] * bool(text)
        system = {"role": "system", "content": [{"type": "text", "text": instruction}]}
        inputs = reference_inputs(
            tiny_checkpoint(family), [system, {"role": "user", "content": parts}], images
        )
        return final_states(family, **inputs)[-1]

    with fastlook.load(tiny_checkpoint(family), device="cpu", dtype="float32") as model:
        found = model.embed([TEXT, image, {"text": TEXT, "image": image, "instruction": "Find it"}])
        wanted = [expected(TEXT, []), expected("", [image]), expected(TEXT, [image], "Find it.")]
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, [unit(each) for each in wanted], atol=1e-4)
        short = model.embed([{"role": "user", "content": TEXT}], dimensions=8)  # from the prefix cache
        np.testing.assert_allclose(short, unit(wanted[0][:8]), atol=1e-4)
        for inputs, options, words in [
            ([], {}, "inputs is empty"),
            ([TEXT, ""], {}, "An input is empty"),
            ({"txt": TEXT}, {}, "may have only text"),
            (TEXT, {"dimensions": 10**6}, "dimensions must be"),
            (TEXT, {"max_tokens": 1}, "max_tokens does not apply"),
        ]:
            with pytest.raises(InputError, match=words):
                model.embed(inputs, **options)


def with_pooling(folder, pooling, modules):
    """A text model as sentence-transformers saves it, whose tokenizer appends an end token."""
    shutil.copytree(tiny_checkpoint("qwen3"), folder)
    tokenizer, end = (
        Tokenizer.from_file(str(folder / "tokenizer.json")),
        min(open_checkpoint(folder).eos_token_ids),
    )
    name = tokenizer.id_to_token(end)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {name}", special_tokens=[(name, end)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "1_Pooling").mkdir()
    for file, content in {
        "1_Pooling/config.json": pooling,
        "modules.json": [{"type": f"sentence_transformers.models.{each}"} for each in modules.split()],
        "config_sentence_transformers.json": {
            "prompts": {"query": "Query: "},
            "default_prompt_name": "query",
        },
    }.items():
        (folder / file).write_text(json.dumps(content))
    return open_checkpoint(folder)


@pytest.mark.parametrize(
    ("pooling", "modules", "pool"),
    [
        (
            {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": False},
            "Pooling Normalize",
            lambda x: unit(x[-1]),
        ),
        ({"pooling_mode": "mean"}, "Transformer Pooling", lambda x: x.mean(0)),
        (
            {"pooling_mode_weightedmean_tokens": True},
            "Pooling",
            lambda x: np.average(x, 0, range(1, len(x) + 1)),
        ),
    ],
)
def test_sentence_transformers_settings(pooling, modules, pool, tmp_path):
    checkpoint = with_pooling(tmp_path / "model", pooling, modules)
    ids = checkpoint.tokenizer.encode(f"Query: {TEXT}")
    assert ids[-1] in checkpoint.eos_token_ids
    expected = pool(final_states("qwen3", input_ids=torch.tensor([ids])))
    with load_checkpoint(checkpoint, device="cpu", dtype="float32", chunk_rows=24) as model:
        for _ in ("fresh", "with its pages cached"):
            np.testing.assert_allclose(model.embed(TEXT), expected, atol=1e-4)
    save_metadata(checkpoint, tmp_path / "copy")
    assert open_checkpoint(tmp_path / "copy").pooling_files == checkpoint.pooling_files


@pytest.mark.parametrize(
    ("pooling", "modules", "words"),
    [
        ({"pooling_mode_max_tokens": True}, "Pooling", "pooling by max_tokens"),
        ({"pooling_mode": "mean"}, "Pooling Dense", "a Dense module"),
        ([], "Pooling", "damaged"),
    ],
)
def test_other_pooling_is_refused(pooling, modules, words, tmp_path):
    checkpoint = with_pooling(tmp_path / "model", pooling, modules)
    with (
        load_checkpoint(checkpoint, device="cpu", dtype="float32") as model,
        pytest.raises(InputError, match=words),
    ):
        model.embed(TEXT)
