import io

import pytest
import torch
import transformers

import fastlook
from fastlook.compat import HFGenerator
from tests.dropin.in_memory import QUESTION, fresh
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import random_image, reference_inputs, reference_tokens

PROMPTS = ["What is the capital of France?", "Write a haiku about rain.", "Add 12 and 30."]


def assert_greedy_like_transformers(model, tokenizer, **options):
    generator = HFGenerator(model, tokenizer, max_new_tokens=16, **options).warmup()
    for prompt in PROMPTS:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        given = inputs["input_ids"][0].tolist()
        tokens = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, len(given) :].tolist()
        result = generator.generate(prompt, verbose=False)
        assert result["input_tokens"].tolist() == given
        assert result["output_tokens"].tolist() == [t for t in tokens if t != tokenizer.eos_token_id]
        assert result["output_text"] == tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.hub
def test_three_prompts_in_a_row_on_real_weights():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_greedy_like_transformers(
        model, transformers.AutoTokenizer.from_pretrained(name), compile="partial"
    )


def test_three_prompts_in_a_row():
    assert_greedy_like_transformers(*fresh("llama"), cache_size=10**6, compile="full")


def test_an_image_from_an_open_file(capsys):
    folder, image, file = tiny_checkpoint("llava_next"), random_image(150, 90), io.BytesIO()
    image.save(file, "PNG")
    file.seek(0)
    generator = HFGenerator(*fresh("llava_next"), max_new_tokens=8)
    result = generator.generate(QUESTION, images=file, print_tokens=True)
    assert result["output_tokens"].tolist() == reference_tokens(folder, QUESTION, [image], max_tokens=8)
    assert (
        result["input_tokens"].tolist()
        == reference_inputs(folder, QUESTION, [image])["input_ids"][0].tolist()
    )
    assert capsys.readouterr().out == result["output_text"]
    short = generator.generate_(QUESTION, images=[image])
    assert list(short) == ["output_text", "output_tokens"]
    assert torch.equal(short["output_tokens"], result["output_tokens"])


def test_sampling_and_raw_prompts():
    model, tokenizer = fresh("llama")

    def two_answers(**options):
        generator = HFGenerator(model, tokenizer, max_new_tokens=24, temperature=2.0, **options)
        results = [generator.generate("Once", use_chat_template=False, verbose=False) for _ in range(2)]
        assert results[0]["input_tokens"].tolist() == tokenizer.encode("Once")
        return {tuple(result["output_tokens"].tolist()) for result in results}

    assert two_answers(do_sample=True, top_k=1) == two_answers()
    assert len(two_answers(do_sample=True)) == 2


@pytest.mark.parametrize(
    "bad", [{"compile": True}, {"max_new_tokens": 0}, {"cache_size": "big"}, {"temperature": -1}]
)
def test_bad_settings_are_refused(bad):
    with pytest.raises(fastlook.InputError, match=next(iter(bad))):
        HFGenerator(*fresh("llama"), do_sample=True, **bad)


@pytest.mark.gpu
def test_on_a_gpu():
    generator = HFGenerator(*fresh("llama", "cuda", torch.float16), max_new_tokens=4).warmup()
    expected = reference_tokens(tiny_checkpoint("llama"), QUESTION, max_tokens=4)
    assert generator.generate(QUESTION)["output_tokens"].tolist() == expected
