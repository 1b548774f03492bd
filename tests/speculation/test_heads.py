"""Trained heads: their wiring against plain PyTorch, and that they change no answer."""

import json
import shutil
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import fastlook
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._engine.speculator import Speculator
from fastlook._models.drafts.mtp import MultiTokenHead
from fastlook._models.drafts.registry import describe_head
from fastlook._models.registry import family_of
from fastlook._ops.reference import Ops
from fastlook._quant.scheme import Scheme
from fastlook._runtime import batch
from fastlook._tools.export import save_quantized
from tests.models.loading import read_json
from tests.models.test_published import published_checkpoint
from tests.speculation.heads import KINDS, Assistant, DFlash, Eagle3, MultiToken, head_of
from tests.speculation.test_speculation import EXACT, LONG, REQUESTS, as_on_a_gpu, essence, undrafted
from tests.support.checkpoints import opened, published, tiny_checkpoint
from tests.support.oracle import random_image, reference_inputs, reference_model, with_forced

PROMPT, IMAGES = "What is this?", [random_image(400, 300)]
each_kind = pytest.mark.parametrize(("kind", "family"), KINDS)


def load(head, always=True, **options):
    model = fastlook.load(**head.options | EXACT | options)
    model._worker.engine.speculator.adapts = not always
    return model


@torch.no_grad()
def seen_by_transformers(family, answer):
    """What a head may read once the model has drawn `answer`."""
    folder = tiny_checkpoint(family)
    body, inputs, calls = reference_model(folder).model, reference_inputs(folder, PROMPT, IMAGES), []
    layers = body.language_model.layers
    hooks = [
        layer.register_forward_pre_hook(lambda _, given: calls.append(given[0].clone())) for layer in layers
    ]
    hooks.append(
        body.language_model.rotary_emb.register_forward_pre_hook(
            lambda _, given, named: places.append([*given, *named.values()][1]), with_kwargs=True
        )
    )
    places, keys = [], {"return_shared_kv_states": True} if family.startswith("gemma") else {}
    out = body(**with_forced(inputs, answer), use_cache=False, **keys)
    for hook in hooks:
        hook.remove()
    newest = body.get_input_embeddings()(torch.tensor([answer[-1:]]))
    return SimpleNamespace(
        inputs=calls,
        final=out.last_hidden_state,
        following=torch.cat((calls[0][:, 1:], newest), 1),
        positions=places[0].expand(3, 1, -1),
        keys=keys and dict(out.shared_kv_states),
    )


@each_kind
def test_drafts_have_the_logits_of_the_head_in_plain_pytorch(kind, family, monkeypatch):
    head, drawn, sample = head_of(kind, family), [], Ops.sample
    with load(head, speculate=3) as model:
        monkeypatch.setattr(
            Ops, "sample", lambda ops, x, settings: sample(ops, drawn.append(x.clone()) or x, settings)
        )
        answer = model.generate(PROMPT, IMAGES, max_tokens=24, ignore_eos=True)
    assert model.stats().drafted_tokens > 40
    place = 0
    for step in range(18):  # each draws the model's tokens, and then three drafts
        verified, *drafts = drawn[4 * step : 4 * step + 4]
        proposed = [each.argmax().item() for each in drawn[max(4 * step - 3, 0) : 4 * step]]
        place += 1 + next(
            at for at, token in enumerate(verified.argmax(1).tolist()) if proposed[at : at + 1] != [token]
        )
        if step in (0, 1, 17):
            expected = list(head.drafts(seen_by_transformers(family, answer.token_ids[:place]), 3))
            torch.testing.assert_close(torch.cat(drafts), torch.stack(expected), atol=1e-3, rtol=0)


@each_kind
def test_answers_do_not_depend_on_a_head(kind, family):
    with load(head_of(kind, family)) as model:
        as_on_a_gpu(model)
        assert essence(model.generate_many(REQUESTS)) == essence(undrafted(family))
        assert essence([model.generate(**REQUESTS[1])]) == essence(undrafted(family)[1:2])


@pytest.fixture(scope="module")
def fitted():
    """It learns one answer by heart, through attention that it cannot change or do without."""
    with fastlook.load(tiny_checkpoint("qwen3_5"), **EXACT) as model:
        answer = model.generate(PROMPT, IMAGES, **LONG).token_ids
    seen = seen_by_transformers("qwen3_5", answer[:-1])
    torch.manual_seed(0)  # only now, since making the models draws numbers unless they are cached
    head = MultiToken("qwen3_5").requires_grad_(False)
    attention = head.layer.self_attn
    attention.o_proj.weight *= 100
    attention.q_norm.weight.fill_(-1)[[0, 8]] = 64  # only the pair that turns fastest
    optimizer = torch.optim.Adam(head.layer.mlp.requires_grad_().parameters(), 0.003)
    for _ in range(200):
        logits = head.logits(head(seen.final, seen.following, seen.positions)[0, 1 - len(answer) :])
        if logits.softmax(1)[range(len(logits)), answer[1:]].min() > 0.5:
            break
        optimizer.zero_grad()
        F.cross_entropy(logits, torch.tensor(answer[1:])).backward(inputs=list(head.layer.mlp.parameters()))
        optimizer.step()
    return head.requires_grad_(False).save(), answer


def swap_inputs(patch):
    step = MultiTokenHead.step
    patch.setattr(
        MultiTokenHead, "step", lambda head, state, following, *rest: step(head, following, state, *rest)
    )


def shift_positions(patch):
    step = MultiTokenHead.step

    def late(head, state, following, rows, *rest):
        rows.positions.add_(rows.cached > 0)  # the answer's, against the prompt's
        return step(head, state, following, rows, *rest)

    patch.setattr(MultiTokenHead, "step", late)


def shift_tokens(patch):
    following = batch.following_tokens
    patch.setattr(batch, "following_tokens", lambda *given: following(*given)[::-1].copy())


def skip_pictures(patch):
    patch.setattr(MultiTokenHead, "reads_features", False)


@pytest.mark.parametrize("fault", [swap_inputs, shift_positions, shift_tokens, skip_pictures])
def test_acceptance_collapses_under_a_wiring_fault(fitted, fault, monkeypatch):
    fault(monkeypatch)
    with load(fitted[0], speculate=1) as model:
        answer = model.generate(PROMPT, IMAGES, **LONG)
    assert answer.token_ids == fitted[1] and answer.acceptance_rate < 0.5


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_fitted_head_is_accepted_in_chunks_batches_and_after_a_prefix_hit(fitted, runs_ahead):
    (head, expected), request = fitted, {"prompt": PROMPT, "images": IMAGES, **LONG}
    with load(head, always=False, speculate=1) as model:
        as_on_a_gpu(model, runs_ahead)
        model._worker.engine.scheduler._chunk_rows = 20
        answers = [model.generate(**request), *model.generate_many([request, REQUESTS[2], request])[::2]]
    assert all(answer.token_ids == expected and answer.acceptance_rate > 0.9 for answer in answers)
    assert answers[-1].cached_tokens and model.stats().accepted_tokens > 50


def test_accepted_drafts_keep_penalties_and_seeds(fitted):
    asked = [
        {"presence_penalty": 1},
        {"temperature": 0.02, "seed": 2, "logprobs": 1},
    ]
    requests = [{"prompt": PROMPT, "images": IMAGES, "max_tokens": 30, **each} for each in asked]
    with fastlook.load(tiny_checkpoint("qwen3_5"), **EXACT) as plain, load(fitted[0], speculate=4) as model:
        as_on_a_gpu(model)
        answers = model.generate_many(requests)
        assert essence(answers) == essence(plain.generate_many(requests))
    assert all(answer.acceptance_rate for answer in answers)


def test_a_format_cuts_a_draft_where_it_is_broken(monkeypatch):
    token = opened("qwen3_5").tokenizer.convert_tokens_to_ids("a")
    monkeypatch.setattr(
        MultiTokenHead, "logits", lambda _, state: F.one_hot(torch.full((len(state),), token), 320).float()
    )
    with load(head_of(MultiToken, "qwen3_5"), speculate=5) as model:
        as_on_a_gpu(model)
        answer = model.generate(PROMPT, regex="(aaab){6}", presence_penalty=1)
    assert answer.text.strip() == "aaab" * 6 and 0.3 < answer.acceptance_rate < 0.7


def test_a_head_that_is_never_right_hardly_drafts():
    with load(head_of(MultiToken, "qwen3_5"), always=False) as model:
        as_on_a_gpu(model)
        model.generate(PROMPT, max_tokens=256, ignore_eos=True)
    assert 0 < model.stats().drafted_tokens < 20


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_saved_model_keeps_its_head_and_says_how_to_use_it(family, tmp_path):
    head = head_of(MultiToken, family)
    save_quantized(open_checkpoint(head.options["model"]), tmp_path / "int8", Scheme("int8"), "rtn", "cpu")
    with (
        pytest.warns(fastlook.FastlookWarning, match='draft="mtp"'),
        fastlook.load(tmp_path / "int8", **EXACT) as plain,
    ):
        expected = plain.generate(PROMPT, max_tokens=8).token_ids
    with (
        warnings.catch_warnings(action="error", category=fastlook.FastlookWarning),
        load(head, model=tmp_path / "int8") as model,
    ):
        assert (
            model.generate(PROMPT, max_tokens=8, skip_special_tokens=False).token_ids == expected
            and model.stats().drafted_tokens
        )


def test_a_drafter_for_another_model_is_refused(tmp_path):
    for (kind, family), other in {(Assistant, "gemma4"): "gemma4_moe", (DFlash, "qwen3_5"): "llama"}.items():
        with pytest.raises(fastlook.LoadError, match="trained for another model"):
            load(head_of(kind, family), model=tiny_checkpoint(other))
    folder = shutil.copytree(head_of(Eagle3, "qwen3_vl").folder, tmp_path / "head")
    (folder / "config.json").write_text(json.dumps(read_json(folder, "config.json") | {"vocab_size": 400}))
    with pytest.raises(fastlook.LoadError, match="a vocabulary of 400"):
        fastlook.load(tiny_checkpoint("qwen3_vl"), draft=folder, **EXACT)
    with pytest.raises(fastlook.LoadError, match="no multi-token head"):
        fastlook.load(tiny_checkpoint("qwen3_5"), draft="mtp", **EXACT)
    with pytest.raises(fastlook.InputError, match="compile does not work"):
        load(head_of(Eagle3, "qwen3_vl"), compile=True)


@pytest.mark.parametrize(
    ("drafter", "model", "taps"),
    [
        ("gemma-4-E4B-it-assistant", "gemma-4-E4B-it", (42,)),
        ("gemma-4-26B-A4B-it-assistant", "gemma-4-26B-A4B-it", (30,)),
        ("Qwen3-VL-4B-Instruct-eagle3", "Qwen3-VL-4B-Instruct", (2, 18, 33)),
    ],
)
def test_published_drafters_are_recognised(drafter, model, taps):
    raw, family = read_json(published(drafter), "config.json"), family_of(published_checkpoint(model))
    assert describe_head(drafter, None, raw, family).taps == taps


@pytest.mark.gpu
@each_kind
def test_on_a_gpu_the_drafts_are_those_of_a_cpu(kind, family):
    """Near ties may go either way in 16 bits, so the answer is one token over and over."""
    head, found = head_of(kind, family), []
    for options in {}, {"device": "cuda", "dtype": "bfloat16"}:
        with load(head, speculate=3, **options) as model:
            speculator, drafts = model._worker.engine.speculator, []
            settle = speculator.settle

            def watch(sequences, settle=settle, drafts=drafts):
                settle(sequences)
                drafts += [token for each in sequences[:1] for token in each.in_flight[-1]]

            speculator.settle = watch
            model.generate(PROMPT, IMAGES, max_tokens=30, logit_bias={299: 100})
            found.append(torch.tensor(drafts[:75:3]))
            assert all(len(x.token_ids) == 40 for x in model.generate_many(REQUESTS[:4]))
    assert (found[0] == found[1]).float().mean() > 0.75


@pytest.mark.gpu
def test_on_a_gpu_a_fitted_head_is_accepted(fitted):
    with load(fitted[0], speculate=1, device="cuda", dtype="float16") as model:
        answer = model.generate(PROMPT, IMAGES, max_tokens=20)
    assert answer.token_ids == fitted[1][:20] and answer.acceptance_rate > 0.9


@pytest.mark.parametrize(("kind", "family"), [KINDS[0], KINDS[3], KINDS[5]])
def test_heads_go_with_fp8_keys_and_quantized_weights(kind, family):
    options, request = {"kv_dtype": "fp8", "quantize": "int8"}, {"prompt": PROMPT, "max_tokens": 6}
    with (
        fastlook.load(tiny_checkpoint(family), **EXACT | options) as plain,
        load(head_of(kind, family), **options) as model,
    ):
        assert model.generate(**request).token_ids == plain.generate(**request).token_ids
        assert model.stats().drafted_tokens


@pytest.mark.parametrize(("kind", "family"), [KINDS[0], KINDS[3]])
def test_a_paused_head_catches_up_before_it_drafts_again(kind, family, monkeypatch):
    def last_draft(first):
        drawn, sample = [], Ops.sample
        with monkeypatch.context() as patch, load(head_of(kind, family), speculate=1) as model:
            patch.setattr(Speculator, "_is_due", lambda _, sequence: first <= sequence.generated <= 21)
            patch.setattr(Ops, "sample", lambda ops, x, rest: sample(ops, drawn.append(x.clone()) or x, rest))
            model.generate(PROMPT, max_tokens=25, ignore_eos=True)
        return drawn[max(at for at, each in enumerate(drawn) if len(each) == 2) - 1]

    torch.testing.assert_close(last_draft(21), last_draft(0), atol=1e-3, rtol=0)
