"""The tuned path at true shapes, against transformers with the same random weights."""

import random
from dataclasses import replace
from functools import cache
from itertools import islice

import pytest
import torch

from fastlook import _process
from fastlook._bench.presets import PRESETS
from fastlook._bench.workload import photos
from fastlook._engine.drafters import NgramDrafter
from fastlook._engine.streams import final_answer
from fastlook._kernels.launcher import Card, Launcher
from fastlook._models.families import llava_next
from fastlook._ops.cuda import CudaOps
from fastlook._quant.quantizers import make_quantizer
from fastlook._quant.scheme import Scheme
from tests.support.full_size import FullSize, cut_down, logits_error
from tests.support.oracle import random_image
from tests.support.tracing import start_trace, trace_logits

pytestmark = pytest.mark.gpu
LOOPED = 1000


def quantized_like(kind):
    """Gives transformers the dequantized weights. In bf16 it also rounds inputs as fp8 tensor cores must."""

    def to_fp8(_, inputs):
        scale = inputs[0].float().abs().amax(-1, keepdim=True) / 448
        return ((inputs[0] / scale).to(torch.float8_e4m3fn).float() * scale).to(inputs[0].dtype)

    def edit(model):
        quantize = make_quantizer(Scheme(kind))
        for name, module in model.model.language_model.named_modules():
            if name.endswith(".experts"):
                for stack in module.parameters():
                    stack.copy_(quantize(stack.flatten(0, 1).bfloat16()).dequantize().view_as(stack))
            elif isinstance(module, torch.nn.Linear) and not name.endswith("shared_expert_gate"):
                module.weight.copy_(quantize(module.weight.bfloat16()).dequantize())
                if kind == "fp8" and module.weight.dtype == torch.bfloat16:
                    module.register_forward_pre_hook(to_fp8)

    return edit


class Judge(FullSize):
    def __init__(self, preset, quantize):
        super().__init__(preset, "cuda")
        edit = quantize and quantized_like(quantize)
        self.exact = self.oracle_logits(torch.float32, edit)
        self.bf16_error = logits_error(self.oracle_logits(torch.bfloat16, edit), self.exact)

    def passes(self, logits):
        error = logits_error(logits, self.exact)
        print(f"logits error {error:.4f}, transformers in bf16 {self.bf16_error:.4f}")
        return error <= 1.5 * self.bf16_error


@cache
def judge_of(preset="llava-next-7b", quantize=None):
    return Judge(preset, quantize)


@pytest.fixture
def model():
    judge = judge_of()
    with judge.load(max_memory="24GiB") as model:
        yield model


def test_logits_and_planted_faults(model, monkeypatch):
    judge = judge_of()
    assert judge.passes(judge.engine_logits(model))

    with monkeypatch.context() as patch:  # the text after the image is one position late
        build = model._prompts.build

        def shifted(*arguments, **options):
            prompt = build(*arguments, **options)
            positions = prompt.positions.copy()
            positions[:, prompt.media[0].rows[-1] + 1 :] += 1
            return replace(prompt, positions=positions)

        patch.setattr(model._prompts, "build", shifted)
        assert not judge.passes(judge.engine_logits(model))

    with monkeypatch.context() as patch:  # two tiles trade places
        cut = llava_next.cut_tiles
        patch.setattr(llava_next, "cut_tiles", lambda *arguments: cut(*arguments)[[1, 0, 2, 3]])
        assert not judge.passes(judge.engine_logits(model))

    with monkeypatch.context() as patch:  # decoding reads another page in place of one
        kv = model._runner.cache
        record = kv.record_pages

        def dropped(updates):
            record(updates)
            kv.page_tables[0, updates[0][1], 70] = kv.page_tables[0, updates[0][1], 71]

        patch.setattr(kv, "record_pages", dropped)
        assert not judge.passes(judge.engine_logits(model))


def test_cached_and_batched_requests_match(model):
    judge = judge_of()
    judge.engine_logits(model)
    reused = model.stats().cached_tokens
    assert judge.passes(trace_logits(model, judge.question, [judge.photo], forced=judge.forced))
    assert model.stats().cached_tokens - reused > 2300

    for others in (2, 20):
        model.clear_caches()
        images = photos()
        next(images)
        beside = [
            model.stream("And this?", [next(images)], max_tokens=200, ignore_eos=True) for _ in range(others)
        ]
        stream, trace = start_trace(model, judge.question, [judge.photo], judge.forced)
        final_answer(stream)
        assert model.stats().running == len(beside)
        assert judge.passes(torch.stack(trace.logits))
        for stream in beside:
            stream.close()


def test_mixed_requests_compile_nothing_and_leave_no_trace(model):
    judge, rng = judge_of(), random.Random(0)

    def first():
        model.clear_caches()
        return model.generate(
            judge.question, [judge.photo], max_tokens=32, temperature=0, ignore_eos=True
        ).token_ids

    expected, modules = first(), model._runner.ops.launcher.modules
    compiled = set(modules)
    settings = [
        {"temperature": 0},
        {"top_k": 20, "top_p": 0.8},
        {"min_p": 0.1, "logprobs": 3},
        {"presence_penalty": 1},
    ]
    requests = [
        {
            "prompt": "word " * rng.choice([1, 9, 30, 200]),
            "images": [
                random_image(rng.randint(20, 1400), rng.randint(20, 1400)) for _ in range(rng.randint(0, 2))
            ],
            "max_tokens": rng.randint(1, 24),
            **rng.choice(settings),
        }
        for _ in range(50)
    ]
    for request in requests[:25]:
        model.generate(**request)
    model.generate_many(requests[25:])
    assert set(modules) == compiled
    assert first() == expected


def test_forty_chats_keep_their_prefixes_and_the_memory_comes_back():
    with judge_of().load() as model:
        pictures, free = list(islice(photos(), 40)), torch.cuda.mem_get_info()[0]
        firsts = [model.generate("What is this?", [each], max_tokens=2) for each in pictures]
        for first, each in zip(firsts, pictures, strict=True):
            again = model.generate("What is this?", [each], max_tokens=2)
            assert again.cached_tokens == (first.prompt_tokens - 1) // 16 * 16
        assert torch.cuda.mem_get_info()[0] < free - 2**33
        model.clear_caches()
        assert torch.cuda.mem_get_info()[0] > free - 2**29


def without_pdl(device, dtype):
    return CudaOps(device, dtype, Launcher(Card.of(device), device, dtype, pdl=False))


@pytest.mark.parametrize("options", [{"ops": without_pdl}, {"dtype": "float16"}], ids=["no PDL", "fp16"])
def test_other_paths(options):
    judge = judge_of()
    with judge.load(**options) as model:
        assert judge.passes(judge.engine_logits(model))


@pytest.mark.parametrize("quantize", ["int8", "int4", "fp8"])
def test_quantized_logits(quantize):
    judge = judge_of(quantize=quantize)
    with judge.load(quantize=quantize) as model:
        assert judge.passes(judge.engine_logits(model))
        assert judge.passes(trace_logits(model, judge.question, [judge.photo], forced=judge.forced))


def test_a_crowd_gets_unpacked_weights_and_the_memory_comes_back():
    judge = judge_of(quantize="int4")
    with judge.load(quantize="int4") as model:
        free, held = torch.cuda.mem_get_info()[0], torch.cuda.memory_allocated()
        beside = [model.stream(f"{n} and", max_tokens=900, ignore_eos=True) for n in range(40)]
        logits = trace_logits(model, judge.question, [judge.photo], forced=judge.forced)
        assert logits_error(logits, judge.exact) <= 1.5 * judge.bf16_error
        assert torch.cuda.memory_allocated() - held >= model._runner.decoder.config.packed_bytes(2, None)
        for stream in beside:
            stream.close()
        model.clear_caches()
        assert torch.cuda.memory_allocated() - held < 2**25  # less than any one matrix
        assert torch.cuda.mem_get_info()[0] > free - 2**29


class Looping(NgramDrafter):
    """Knows that the answer is one token over and over, and gets every seventh place wrong."""

    def may_propose(self, sequence):
        return True

    def propose(self, counts):
        return {
            sequence: [LOOPED + ((sequence.generated + at) % 7 == 0) for at in range(count)]
            for sequence, count in counts.items()
        }


def test_drafts_that_run_ahead_leave_the_logits_of_plain_steps():
    judge = judge_of(quantize="int4")
    options = {"max_tokens": 64, "temperature": 0, "logit_bias": {LOOPED: 100}, "logprobs": 0}
    with judge.load(draft=Looping(), quantize="int4", context=4096) as model:
        answer = model.generate(judge.question, [judge.photo], **options)
        plain = trace_logits(model, judge.question, [judge.photo], forced=answer.token_ids)
    assert 0.2 < answer.acceptance_rate < 1
    checked = torch.tensor([entry.logprob for entry in answer.logprobs])
    error = (checked - plain.log_softmax(1)[:, LOOPED]).square().mean().sqrt() / plain.std()
    assert error < 1.5 * judge.bf16_error


@pytest.mark.parametrize(
    "preset", ["qwen3-vl-8b", "qwen3-vl-2b", "qwen2.5-vl-7b", "smolvlm-256m", "llava-1.5-7b"]
)
def test_other_presets(preset):
    judge = judge_of(preset)
    with judge.load() as model:
        assert judge.passes(judge.engine_logits(model))
        compiled = set(model._runner.ops.launcher.modules)
        for size in ((31, 639), (500, 333), (1, 1), (1700, 1200)):
            model.generate("And this?", [random_image(*size)], max_tokens=2)
        assert set(model._runner.ops.launcher.modules) == compiled


@pytest.mark.parametrize("preset", ["qwen3-vl-2b", "gemma-4-e4b"])
def test_a_server_replays_the_tower_for_a_usual_size(preset, monkeypatch):
    monkeypatch.setattr(_process, "is_ours", True)
    judge = judge_of(preset)
    with judge.load() as model:
        model._ready_to_serve()
        graphs = len(model._runner._graphs)
        for photo in islice(photos(), 1, 5):
            model.generate("And this?", [photo], max_tokens=2)
        beside = [model.stream(f"{n} and", max_tokens=900, ignore_eos=True) for n in range(100)]
        logits = trace_logits(model, judge.question, [judge.photo], forced=judge.forced)
        assert logits_error(logits, judge.exact) <= 1.5 * judge.bf16_error
        assert len(model._runner._graphs) == graphs + 1 and model.stats().running == len(beside)


@pytest.mark.parametrize("preset", ["qwen3.5-9b", "qwen3.6-35b-a3b", "gemma-4-e4b", "gemma-4-26b-a4b"])
def test_recurrent_layers_experts_and_gemma(preset, monkeypatch):
    judge = judge_of(preset)
    with judge.load(context=4096) as model:
        ops = model._runner.ops
        compiled = set(ops.launcher.modules)
        assert judge.passes(judge.engine_logits(model))
        assert judge.passes(trace_logits(model, judge.question, [judge.photo], forced=judge.forced))
        assert model.stats().cached_tokens > 250

        beside = [model.stream("Go on. " * n, max_tokens=200, ignore_eos=True) for n in range(1, 12)]
        assert judge.passes(trace_logits(model, judge.question, [judge.photo], forced=judge.forced))
        for stream in beside:
            stream.close()
        for size in ((31, 639), (1, 1), (1700, 1200)):
            model.generate("And this?", [random_image(*size)], max_tokens=2)
        assert set(ops.launcher.modules) == compiled

        merge = ops.merge_features  # a picture's rows in the wrong order
        monkeypatch.setattr(ops, "merge_features", lambda hidden, rows, x: merge(hidden, rows, x.flip(0)))
        assert not judge.passes(judge.engine_logits(model))


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_experts(quantize):
    """With fewer layers, since the oracle holds them in float32."""
    preset = cut_down(PRESETS["qwen3-vl-30b-a3b"], 4, text={"num_hidden_layers": 12})
    judge = Judge(preset, quantize)
    with judge.load(quantize=quantize, context=4096) as model:
        assert judge.passes(judge.engine_logits(model))


def test_loading_experts_keeps_within_max_memory():
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    with FullSize("qwen3-vl-30b-a3b", "cuda").load(quantize="int4", max_memory="20GiB"):
        assert torch.cuda.max_memory_reserved() - before < 19.25 * 2**30  # CUDA itself takes the rest
