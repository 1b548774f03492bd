"""Recurrent layers, experts, shared keys and two-way pictures under all that the scheduler may do."""

import pytest
import torch

import fastlook
from fastlook._engine.streams import final_answer
from fastlook._models.registry import family_of
from tests.engine.harness import assert_holds_nothing, load, together, tokens_of
from tests.models.loading import load_encoder
from tests.models.test_encoders import reference_features
from tests.speculation.test_speculation import Scripted
from tests.support.checkpoints import opened, tiny_checkpoint
from tests.support.oracle import random_image, reference_logits, reference_tokens
from tests.support.tracing import start_trace

each_family = pytest.mark.parametrize(
    "family", ["qwen3_5", "qwen3_5_moe", "qwen3_vl_moe", "gemma3", "gemma4", "gemma4_moe", "gemma4_unified"]
)
PHOTO, STORY, FORCED = random_image(250, 170), "It rained, and then the sun came out. " * 4, [40, 77, 200]
REQUESTS = [{"prompt": STORY[: 20 * n], "images": [PHOTO] * (n % 2), "max_tokens": 36} for n in range(1, 5)]


@each_family
def test_preempted_and_with_rejected_drafts(family):
    folder = tiny_checkpoint(family)
    expected = [reference_tokens(folder, each["prompt"], each["images"], max_tokens=36) for each in REQUESTS]

    def nearly_right(sequence, count):
        answers = (
            each
            for each in expected
            if each[: sequence.generated] == sequence.tokens[sequence.prompt_length :]
        )
        ahead = next(answers, [])[sequence.generated :][:count]
        return [token + ((sequence.generated + at) % 5 == 3) for at, token in enumerate(ahead)]

    with load(
        family, runs_ahead=True, chunk_rows=40, draft=Scripted(nearly_right, True), context=512
    ) as model:
        model._runner.ops.short_run, scheduler = 16, model._worker.engine.scheduler
        schedule, turns = scheduler.schedule, iter(range(10**6))

        def preempting(drafts):
            if next(turns) % 9 == 8 and len(scheduler.running) > 1:
                scheduler._preempt(scheduler.running[-1])
            return schedule(drafts)

        scheduler.schedule = preempting
        assert tokens_of(together(model, REQUESTS)) == expected
        assert_holds_nothing(model)
        stats = model.stats()
    assert stats.preemptions > 1 and 0.2 < stats.accepted_tokens / stats.drafted_tokens < 0.9


@each_family
def test_prefix_hits_after_a_picture_and_after_windows_have_moved_on(family):
    picture = {"type": "image"}
    first = [
        {
            "role": "user",
            "content": [{"type": "text", "text": STORY}, picture, {"type": "text", "text": STORY}],
        }
    ]
    other = [{"role": "user", "content": [*first[0]["content"][:2], {"type": "text", "text": "Why?"}]}]
    later = [*first, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": STORY}]
    with load(family, chunk_rows=64, context=1024) as model:
        length = model.generate(first, [PHOTO], max_tokens=20, ignore_eos=True).prompt_tokens
        end_of_picture = model._prompts.build(first, [PHOTO]).media[0].stop
        for messages, least in (later, length - 16), (other, end_of_picture - 16):
            stream, trace = start_trace(model, messages, [PHOTO], FORCED)
            cached = final_answer(stream).cached_tokens
            expected = reference_logits(tiny_checkpoint(family), messages, [PHOTO], forced=FORCED)
            torch.testing.assert_close(torch.stack(trace.logits), expected, atol=1e-3, rtol=0)
            # A two-way picture that is longer than the window is read again whole.
            assert cached >= least or (
                messages is other and model._runner.family.vision.two_way_rows and cached
            )


def test_shared_keys_are_stored_once_and_their_layers_see_only_a_prompts_last_row(monkeypatch):
    with load("gemma4") as model:
        ops, rows = model._runner.ops, []
        assert len({layer.data_ptr() for layer in model._runner.cache.layers}) == 3
        attend = ops.attend
        monkeypatch.setattr(ops, "attend", lambda qkv, *rest: attend(rows.append(len(qkv)) or qkv, *rest))
        length = model.generate(STORY, max_tokens=1).prompt_tokens
    assert rows == [length] * 3 + [1] * 2


@pytest.mark.parametrize("family", ["gemma4", "gemma4_unified"])
def test_max_image_tokens_picks_among_gemmas_budgets(family):
    vision = family_of(opened(family)).vision
    tokens = [vision.plan(*PHOTO.size, cap, 1).tokens for cap in (None, 1, 70, 139, 140, 300, 10**6)]
    assert tokens == [60, 60, 60, 126, 126, 260, 1080]
    expected = reference_features(family, PHOTO, max_soft_tokens=140)
    torch.testing.assert_close(load_encoder(opened(family))(PHOTO, 140)[0], expected, atol=1e-4, rtol=0)


def test_what_gemma_cannot_do_is_refused_by_name():
    with pytest.raises(fastlook.LoadError, match=r"overflows float16.*bfloat16"):
        load("gemma4", dtype="float16")
    with load("gemma4") as model:
        for kind in ("audio", "input_audio"):
            with pytest.raises(fastlook.InputError, match=r"[Aa]udio"):
                model.generate([{"role": "user", "content": [{"type": kind, kind: "speech.wav"}]}])


def test_states_borrow_what_keys_leave_unused_until_a_long_prompt_needs_it():
    crowd = [{"prompt": STORY[:n], "max_tokens": 40, "ignore_eos": True} for n in range(10, 18)]
    long = {"prompt": STORY * 20, "max_tokens": 2, "ignore_eos": True}
    with load("qwen3_5", context=4096) as model:
        expected, length = tokens_of(together(model, [*crowd, long])), model.generate(**long).prompt_tokens
        assert [reach.sparse for reach in model._runner.decoder.config.reaches] == [True, False]
    shares = 11, length // 16 + 2
    with load("qwen3_5", context=length + 2, plan={"first_pages": (11, 2), "max_pages": shares}) as model:
        cache = model._runner.cache
        cache.page_bytes = [1, 1]  # at a tiny model's widths a page of keys is worth little
        cache._most_bytes = sum(shares)
        assert tokens_of(together(model, crowd)) == expected[:-1]
        assert cache.pages[0] > 2 * len(crowd) and sum(cache.pages) <= sum(shares)
        assert model.generate(**long).token_ids == expected[-1]
        assert cache.pages[0] == shares[0]


def test_a_crowd_gets_back_what_long_prompts_have_borrowed():
    crowd = [{"prompt": STORY[:n], "max_tokens": 60, "ignore_eos": True} for n in range(10, 22)]
    with load("qwen3_5", context=1024, plan={"first_pages": (11, 66), "max_pages": (60, 80)}) as model:
        cache = model._runner.cache
        cache.page_bytes, cache._most_bytes = [1, 1], 140
        together(model, [{"prompt": f"{n}{STORY * 8}"[:1120], "max_tokens": 30} for n in range(2)])
        assert cache.pages[1] > 120
        together(model, crowd)
        assert cache.pages[0] > 2 * len(crowd) and cache.pages[1] <= 140 - cache.pages[0]
