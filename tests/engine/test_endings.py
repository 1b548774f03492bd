"""Where answers begin and end."""

import pytest

from fastlook import InputError
from tests.engine.harness import ENDLESS, answer_of, load, together, tokenizer
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import random_image, reference_logits, reference_tokens
from tests.support.recipes import VISION_FAMILIES
from tests.support.tokens import EOS, token_id


def test_an_empty_prompt_and_one_token(model):
    answer = model.generate("", max_tokens=1)
    assert answer.token_ids == reference_tokens(tiny_checkpoint("llava"), "", max_tokens=1)
    assert (answer.finish_reason, answer.timings.decode_tok_s, answer.logprobs) == ("length", 0, None)
    assert 0 < answer.timings.ttft_ms <= answer.timings.total_ms
    assert model.generate("", raw=True, max_tokens=1).prompt_tokens == 1
    assert str(answer) == answer.text


@pytest.mark.parametrize("context", [64, 65])
def test_prompts_and_answers_that_fill_the_context(context, runs_ahead):
    pages = {"max_pages": -(-context // 16) + 1}  # the least that a plan allows
    with load("llama", runs_ahead=runs_ahead, context=context, plan=pages) as model:
        room = context - model.generate("", max_tokens=1).prompt_tokens
        prompts = ["x" * room, "y" * (room - 1), "z" * (room - 20)]
        answers = together(model, [{"prompt": p, "ignore_eos": True, "max_tokens": 10**9} for p in prompts])
        assert [(len(a.token_ids), a.finish_reason) for a in answers] == [(n, "length") for n in (1, 2, 21)]
        for prompt, answer in zip(prompts, answers, strict=True):
            logits = reference_logits(tiny_checkpoint("llama"), prompt, forced=answer.token_ids)
            assert answer.token_ids == logits.argmax(-1).tolist()
        with pytest.raises(InputError, match=f"{context + 1} tokens.*holds {context}"):
            model.generate("x" * (room + 1))


def test_every_end_token_ends_the_answer_and_is_no_part_of_its_text(runs_ahead):
    ends = frozenset({token_id(EOS), token_id("<end_of_utterance>"), 40})
    with load(runs_ahead=runs_ahead, checkpoint={"eos_token_ids": ends}) as model:
        for end in ends:
            for max_tokens in (1, 5):
                answer = answer_of(model.stream("Hi", logit_bias={end: 100}, max_tokens=max_tokens))
                assert (answer.token_ids, answer.text, answer.finish_reason) == ([end], "", "stop")
            answer = model.generate("Hi", logit_bias={end: 100}, max_tokens=3, ignore_eos=True)
            assert (answer.token_ids, answer.finish_reason) == ([end] * 3, "length")
        assert model.stats().generated_tokens == 3 * 5


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "1 猫 🙂 END 2", "stop"),
        ({"stop": "END"}, "1 猫 🙂 ", "stop"),
        ({"stop": ["2", "猫 🙂"]}, "1 ", "stop"),
        ({"stop": "END", "max_tokens": 13}, "1 猫 🙂 EN", "length"),
        ({"stop": "END", "max_tokens": 14}, "1 猫 🙂 ", "stop"),
    ],
)
def test_pieces_join_to_the_text_and_leak_no_stop_string(model, options, text, reason):
    stream = model.stream("Hi", choices=["1 猫 🙂 END 2"], **options)
    assert ("".join(stream), stream.answer.text, stream.answer.finish_reason) == (text, text, reason)


def test_the_text_is_the_tokenizers(model):
    answer = answer_of(model.stream("Hi", temperature=2, seed=0, max_tokens=60, ignore_eos=True))
    assert answer.text == tokenizer().decode(answer.token_ids, skip_special_tokens=True)
    assert answer.timings.decode_tok_s == pytest.approx(
        59e3 / (answer.timings.total_ms - answer.timings.ttft_ms)
    )


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_thin_images_get_an_answer_from_every_family(family):
    sizes = [(1, 1), (313, 1), (3, 200), (31, 639), (390, 5000)]
    with load(family) as model:
        requests = [
            {"prompt": "?", "images": random_image(*size), "max_tokens": 2, **ENDLESS} for size in sizes
        ]
        bare = model.generate("?", max_tokens=1).prompt_tokens
        for answer in model.generate_many(requests):
            assert answer.token_ids == [40, 40] and answer.prompt_tokens > bare
