"""Adapters that stay unmerged, against PEFT."""

import threading

import pytest
import torch

import fastlook
from fastlook import InputError, LoadError
from fastlook._engine.streams import final_answer
from tests.speculation.heads import KINDS, head_of
from tests.support.adapters import save_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import run
from tests.support.oracle import random_image, reference_inputs, reference_logits, with_forced
from tests.support.recipes import VISION_FAMILIES
from tests.support.tokens import tiny_tokenizer
from tests.support.tracing import start_trace, trace_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
QUESTION, FORCED = "What is there to say of the things that are in here?", [40, 50, 60, 70]


def peft_logits(model, family, images):
    inputs = with_forced(reference_inputs(tiny_checkpoint(family), QUESTION, images), FORCED)
    with torch.no_grad():
        return model(**inputs).logits[0, -len(FORCED) :]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_vl", {"draft": "ngram"}),
        ("qwen3_5_moe", {}),
        ("gemma4", {}),
        ("qwen3_5", {"tensor_parallel": 2}),
    ],
)
def test_a_mixed_batch_matches_peft_and_caches_stay_apart(family, options, tmp_path):
    folder, images = tiny_checkpoint(family), [random_image(90, 60)] if family in VISION_FAMILIES else None
    settings = {
        "wide": {},
        "narrow": {"r": 20, "use_rslora": True, "target_modules": r".*language_model.*(q|down)_proj"},
    }
    if family == "qwen3_5_moe":
        settings["narrow"]["target_modules"] = r".*language_model.*(q_proj|in_proj_a)"
    expected = {None: reference_logits(folder, QUESTION, images, forced=FORCED)}
    for seed, (name, own) in enumerate(settings.items()):
        expected[name] = peft_logits(save_adapter(family, tmp_path / name, seed, **own), family, images)
        assert (expected[name] - expected[None]).abs().max() > 1e-2

    adapters = {name: tmp_path / name for name in settings}
    with fastlook.load(folder, device="cpu", dtype="float32", adapters=adapters, **options) as model:
        assert model.adapters == ("wide", "narrow")
        for is_again in (False, True):
            together = threading.Event()
            model._worker.call(lambda _, together=together: together.wait(20))
            started = {name: start_trace(model, QUESTION, images, FORCED, adapter=name) for name in expected}
            together.set()
            for name, (stream, trace) in started.items():
                assert (final_answer(stream).cached_tokens > 0) == is_again
                assert (torch.stack(trace.logits) - expected[name]).abs().max() < 1e-3
        with pytest.raises(InputError, match=r"no adapter 'other'\. These are loaded: wide, narrow"):
            model.generate("Hi", adapter="other")


def test_an_adapter_on_a_base_that_is_stored_quantized(tmp_path):
    expected = peft_logits(save_adapter("qwen2", tmp_path / "a"), "qwen2", None)
    assert run("quantize", tiny_checkpoint("qwen2"), tmp_path / "base", "--to", "int8").status == 0
    with fastlook.load(
        tmp_path / "base", device="cpu", dtype="float32", adapters={"a": tmp_path / "a"}
    ) as model:
        adapted, plain = (trace_logits(model, QUESTION, forced=FORCED, adapter=name) for name in ("a", None))
    assert (adapted - expected).norm() < 0.03 * expected.norm() < (plain - expected).norm() / 4


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"target_modules": "all-linear"}, "changes '.*(vision_tower|multi_modal_projector).*adapter="),
        ({"target_modules": ["lm_head"]}, "changes '.*lm_head"),
        ({"use_dora": True}, "DoRA"),
    ],
)
def test_what_cannot_stay_unmerged_is_refused_by_name(settings, words, tmp_path):
    save_adapter("llava", tmp_path, **settings)
    with pytest.raises(LoadError, match=words):
        fastlook.load(tiny_checkpoint("llava"), adapters={"a": tmp_path})


def test_other_refusals(tmp_path):
    save_adapter("llama", tmp_path)
    with pytest.raises(InputError, match="must map names"):
        fastlook.load(tiny_checkpoint("llama"), adapters=[tmp_path])
    with pytest.raises(InputError, match="adapters and compile"):
        fastlook.load(tiny_checkpoint("llama"), adapters={"a": tmp_path}, compile=True)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(LoadError, match="chat template of its own"):
        fastlook.load(tiny_checkpoint("llama"), adapters={"a": tmp_path})


def test_a_draft_head_changes_neither_an_adapters_answer_nor_its_scores(tmp_path):
    head = head_of(*KINDS[0])
    save_adapter(KINDS[0][1], tmp_path)

    def results(**options):
        with fastlook.load(**options, device="cpu", dtype="float32", adapters={"a": tmp_path}) as model:
            answer = model.generate(QUESTION, adapter="a", max_tokens=12, ignore_eos=True, prompt_logprobs=0)
            scores = model.score(QUESTION, candidates=["a cat", "the dog"], adapter="a")
            return answer, [*scores, *(token.logprob for token in answer.prompt_logprobs[1:])]

    (drafted, scores), (plain, expected) = results(**head.options), results(model=head.options["model"])
    assert (drafted.token_ids, drafted.acceptance_rate is None) == (plain.token_ids, False)
    assert scores == pytest.approx(expected, abs=1e-3)
