import functools
import re

import pytest

import fastlook
from fastlook import InputError, LoadError
from fastlook._engine.builder import CHUNK_SIZES
from fastlook._models.registry import family_of
from fastlook._quant.scheme import Scheme
from fastlook._runtime import memory
from fastlook._runtime.memory import GIB, MIB, parse_size, plan_memory
from tests.engine.harness import ENDLESS, load
from tests.support.checkpoints import tiny_checkpoint
from tests.support.full_size import FullSize

OVERHEAD = 512 * MIB + memory._CUDA_LIBRARIES  # the first is CUDA's context, which a real load measures
# Parameters as transformers counts them, and the bytes of one token's keys and values in 16 bits.
SIZES = {"llava-next-7b": (7_566_747_648, 2 * 32 * 8 * 128 * 2), "llava-1.5-7b": (7_063_427_072, 2**19)}


@functools.cache
def family(preset):
    full = FullSize(preset, "cpu")
    return family_of(full.checkpoint())


def plan(gib, preset="llava-next-7b", *, context=None, quantize=None, fill=True):
    return plan_memory(
        family(preset),
        itemsize=2,
        scheme=quantize and Scheme(quantize),
        context=context,
        allowed=int(gib * GIB),
        overhead=OVERHEAD,
        chunk_sizes=CHUNK_SIZES["cuda"],
        fill=fill,
        reads_host_memory=True,
    )


def planned_bytes(planned, preset="llava-next-7b"):
    table = 32064 * 4096 * 2 if planned.embedding_on_host else 0
    weights = memory.weight_bytes(family(preset), 2) - table
    return OVERHEAD + weights + planned.working_bytes + planned.max_pages[0] * 16 * SIZES[preset][1]


@pytest.mark.parametrize("preset", SIZES)
def test_weights_are_counted_as_transformers_counts_them(preset):
    unused_tower_layer = 12 * 1024**2
    expected = 2 * (SIZES[preset][0] - unused_tower_layer)
    assert memory.weight_bytes(family(preset), 2) == pytest.approx(expected, abs=4 * MIB)


def test_the_reference_model_fits_a_16_gb_card_in_float16():
    planned = plan(15.5, context=4096)
    assert planned.context == 4096 <= (planned.max_pages[0] - 1) * 16
    assert planned.max_pages == (4096 // 16 + 1,) and 15.25 * GIB < planned_bytes(planned) <= 15.5 * GIB


def test_a_model_with_no_grouped_heads_fits_there_with_a_shorter_context():
    planned = plan(15.5, "llava-1.5-7b")
    assert 2048 <= planned.context < 4096 and planned_bytes(planned, "llava-1.5-7b") <= 15.5 * GIB


@pytest.mark.parametrize(("quantize", "gib"), [("int8", 9.5), ("int4", 6.5)])
def test_quantized_models_fit_their_targets(quantize, gib):
    assert plan(gib, context=4096, quantize=quantize).context == 4096


@pytest.mark.parametrize("fill", [False, True])
@pytest.mark.parametrize("gib", [15.3, 15.5, 16, 17.3, 24, 80])
def test_a_plan_holds_its_context_within_its_memory(gib, fill):
    planned = plan(gib, fill=fill)
    assert planned_bytes(planned) <= gib * GIB
    assert (planned.max_pages[0] - 1) * 16 >= planned.context
    assert planned.first_pages == planned.max_pages if fill else planned.first_pages <= planned.max_pages


def test_the_default_leaves_most_of_a_large_card_alone():
    planned = plan(80, fill=False)
    assert (planned.context, planned.chunk_rows, planned.embedding_on_host) == (32768, 3072, False)
    assert planned.first_pages == (1025,) and planned.max_pages[0] > 28_000


def test_a_refusal_gives_the_numbers_and_options_that_do_fit():
    with pytest.raises(LoadError) as refusal:
        plan(16, context=32768)
    message = str(refusal.value)
    assert re.search(
        r"context of 32768 \(13\.8\d GiB of weights, 4\.00 GiB of cache\), and 16\.00 GiB", message
    )
    context = int(re.search(r"context=(\d+)", message)[1])
    assert plan(16, context=context).context == context
    with pytest.raises(LoadError):
        plan(16, context=context + 1)
    schemes = re.findall(r'quantize="(\w+)"', message)
    assert schemes == ["int8", "int4"] and all(plan(16, context=32768, quantize=kind) for kind in schemes)


def test_a_refusal_offers_only_what_fits():
    with pytest.raises(LoadError, match=r'What would fit: quantize="int4" \(\d\.\d\d GiB\)\.$'):
        plan(7)
    with pytest.raises(LoadError, match="smaller model"):
        plan(2)


def test_sizes():
    sizes = {
        "15GiB": 15 * GIB,
        " 1.5 gib ": 3 * GIB // 2,
        "16GB": 16 * 10**9,
        "512MiB": 512 * MIB,
        10**9: 10**9,
    }
    assert {text: parse_size(text) for text in sizes} == sizes
    for bad in ("", "lots", "15 GiBs", "-1GiB", -1, 0, True, float("nan"), "50%"):
        with pytest.raises(InputError, match="max_memory"):
            parse_size(bad)


def test_max_memory_sets_the_context_and_the_cache_of_a_real_load():
    with load("llama", max_memory="6MiB") as model:
        runner = model._runner
        held = runner.decoder.weight_bytes + runner.decoder.embedding.nbytes + runner.plan.working_bytes
        assert 5.9 * MIB < held + sum(layer.nbytes for layer in runner.cache.layers) <= 6 * MIB
        assert 1024 <= model.context < 4096
        answer = model.generate("x" * (model.context - 3), raw=True, **ENDLESS)
        assert answer.token_ids == [40] * 3
    with pytest.raises(LoadError, match="is available"):
        load("llama", max_memory="1MiB")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("context", 0),
        ("context", 4097),
        ("dtype", "int8"),
        ("device", "gpu"),
        ("group_size", 32),
        ("limits", {}),
    ],
)
def test_loads_options_are_refused_by_name(name, value):
    with pytest.raises(InputError, match=name):
        fastlook.load(tiny_checkpoint("llama"), **{name: value})


@pytest.mark.parametrize("context", [None, 4096])
def test_a_full_cache_leaves_room_for_the_allocators_rounding(context):
    assert 23 * GIB - 300 * 2**20 < planned_bytes(plan(23, context=context)) <= 23 * GIB - 256 * 2**20
