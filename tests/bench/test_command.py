import json
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch

import fastlook
from fastlook._bench import bandwidth, figures, on_disk, peer
from fastlook._bench.presets import PRESETS
from fastlook._bench.settings import Settings
from fastlook._bench.stopwatch import Stopwatch
from fastlook._bench.timed_loading import load_timed
from fastlook._checkpoint.loader import open_checkpoint
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import python, run
from tests.support.full_size import FullSize, tiny_preset

QUICK = ["--device", "cpu", "--dtype", "float32", "--runs", "1", "--max-tokens", "12"]


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(bandwidth, "read_bandwidth", lambda device: 1e10)

    def measure(*arguments, status=0):
        done = run("bench", *QUICK, *arguments)
        assert done.status == status, done.err
        return done

    return measure


def test_every_figure_is_reported(bench, tiny, tmp_path):
    extras = [
        "--sampled",
        "--schema",
        "--http",
        "--requests",
        3,
        *("--labels", 3, "--adapters", 2),
        "--pages",
        3,
        "--profile",
        tmp_path / "trace.json",
    ]
    with torch.compiler.set_stance("force_eager"):  # the static cache runs; a minute of compiling does not
        printed = bench("--preset", tiny, "--json", "--peer", "transformers", *extras)
    result = json.loads(printed.out)
    rates = [f"{kind}decode_tok_s" for kind in ("", "sampled_", "schema_", "http_", "adapter_")]
    times = ["ttft_ms", "labels_ms", "followup_ttft_ms", "http_ttft_ms", "startup_s", "load_s"]
    assert all(
        result[key] > 0 for key in [*rates, *times, "images_per_s", "ocr_pages_per_s", "peak_memory_gib"]
    )
    assert (result["prompt_tokens"], result["followup_cached_tokens"]) == (90, 64)
    assert list(result["peers"]) == ["transformers eager", "transformers compiled"]
    assert result["versions"]["torch"] == torch.__version__ and result["hardware"]["cpu_cores"] >= 1
    assert not result["fresh_process"]

    matrices = 2 * (2 * 128 * 128 + 2 * 64 * 128 + 3 * 128 * 256) + 4096 * 128
    keys_and_values = 2 * 2 * 64 * (90 + 6)
    assert result["bytes_per_token"] == pytest.approx(4 * (matrices + keys_and_values), rel=1e-3)
    assert result["bandwidth_fraction"] == result["bytes_per_token"] * result["decode_tok_s"] / 1e10

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert any("attention" in event.get("name", "") for event in events)


def test_a_cycle_of_drafts_is_costed_in_plain_steps(bench, tiny):
    drafting = "--preset", tiny, "--draft", "int4", "--speculate", 2
    result = json.loads(bench(*drafting, "--json").out)
    assert result["cycle_cost"] == pytest.approx(result["cycle_ms"] / 1e3 * result["plain_decode_tok_s"])
    assert result["cycle_ms"] > 0 and 0 < result["acceptance"] <= 1
    assert "cycle" in bench(*drafting).out.lower()
    assert "speech preset" in bench("--preset", "higgs-audio-3b", "--draft", "ngram", status=1).err


def test_a_model_is_measured_beside_its_peer(bench):
    table = bench(
        "--model", tiny_checkpoint("qwen3_vl"), "--quantize", "int8", "--peer", "transformers-eager"
    ).out
    assert "tiny-qwen3_vl in int8" in table and "transformers eager" in table and "compiled" not in table
    assert len(next(line for line in table.splitlines() if line.startswith("First token, ms")).split()) == 5


@pytest.mark.parametrize(("free", "decodes"), [(10**9, ("float32", 30)), (10, ("bfloat16", 20))])
def test_a_cpus_peer_gets_each_figure_from_its_faster_dtype_that_fits(monkeypatch, free, decodes):
    monkeypatch.setattr(peer, "free_and_total", lambda device: (free, free))
    timed = {
        torch.bfloat16: {"ttft_ms": 5, "decode_tok_s": 20},
        torch.float32: {"ttft_ms": 9, "decode_tok_s": 30},
    }
    model = SimpleNamespace(get_memory_footprint=lambda: 100)
    best = peer.InFasterDtype(
        lambda dtype: SimpleNamespace(eager=lambda *_: timed[dtype], _model=model)
    ).eager(9, 1)
    assert (best["ttft_dtype"], best["ttft_ms"]) == ("bfloat16", 5)
    assert (best["decode_dtype"], best["decode_tok_s"]) == decodes


def test_a_run_is_warm_only_if_it_compiles_no_kernel(bench, tiny, tmp_path, monkeypatch):
    def cache_of(quantize):
        return json.loads(bench("--preset", tiny, "--json", "--quantize", quantize).out)["kernel_cache"]

    monkeypatch.setenv("FASTLOOK_CACHE", str(tmp_path))
    assert [cache_of(kind) for kind in ("int8", "int8", "int4")] == ["cold", "warm", "cold"]


def test_a_part_that_fails_costs_no_other_figure(bench, tiny, monkeypatch):
    monkeypatch.setattr(figures.Meter, "images_per_s", lambda *_: 1 / 0)
    printed = bench("--preset", tiny, "--json", "--requests", 2, status=1)
    result = json.loads(printed.out)
    assert list(result["errors"]) == ["requests"] and result["bandwidth_fraction"] > 0
    assert "error: requests could not be measured" in printed.err


FRESH_RUN = """
import json, sys
from fastlook._bench import presets, run
from fastlook._cli import main

def load_unless_imported(self, location, start=run._Run._start):
    assert "transformers" not in sys.modules, "writing the preset imported transformers"
    return start(self, location)

presets.PRESETS["tiny"], run._Run._start = presets.Preset(**json.load(sys.stdin)), load_unless_imported
main(sys.argv[1:])
"""


def test_a_fresh_process_times_its_imports_and_loads_from_disk(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTLOOK_CACHE", str(tmp_path / "cache"))
    weights = tmp_path / "weights"
    command = ("bench", *QUICK, "--preset", tiny, "--json", "--from-disk", weights)
    command += "--quantize", "int8", "--peer", "transformers-eager"
    finished = python("-c", FRESH_RUN, *command, input=json.dumps(asdict(PRESETS[tiny])))
    result = json.loads(finished.stdout)
    assert (result["fresh_process"], result["kernel_cache"], result["weights"]) == (True, "cold", "from disk")
    theirs = result["peers"]["transformers eager"]
    assert theirs["startup_s"] > theirs["first_request_s"] > 0 and theirs["load_s"] > 0

    monkeypatch.setattr(on_disk, "write_folder", None)  # it is written only once
    with on_disk.checkpoint_location(Settings(preset=tiny, from_disk=weights)) as folder:
        assert list(weights.iterdir()) == [folder]
    check = FullSize(tiny_preset(), "cpu", forced=2)
    with fastlook.load(folder, device="cpu") as saved, check.load() as drawn:
        assert check.engine_logits(saved).equal(check.engine_logits(drawn))


def test_reading_and_quantizing_each_count_as_weights_time(tiny):
    class Counter(Stopwatch):
        laps = 0

        def running(self):
            self.laps += 1
            return super().running()

    check, plain, quantized = FullSize(tiny, "cpu"), Counter(), Counter()
    for loading, counter in ({}, plain), ({"quantize": "int8"}, quantized):
        settings = Settings(preset=tiny, loading={"device": "cpu", **loading})
        load_timed(open_checkpoint(check.folder), settings, counter).close()
    assert plain.laps > 14 and quantized.laps >= plain.laps + 14  # seven matrices in each of two layers


def test_the_rate_leaves_out_the_first_token():
    timed = figures.TimedAnswer(fastlook.Answer("", [0] * 256, 1, 0, "length", None), 0.5, 0.6, 1.5)
    assert timed.decode_tok_s == 255


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--preset llava", "llava-next-7b"),
        ("--preset tiny --model x", "--model cannot go with --preset"),
        ("--preset tiny --peer vllm", "transformers-eager"),
        ("--preset tiny --requests 0", "--requests must be at least 1"),
        ("--preset tiny --profile no/such/trace.json", "no folder"),
        ("--preset tiny --context 96", "ended after 7 of 12 tokens"),
        ("--from-disk x", "--from-disk needs --preset"),
    ],
)
def test_mistakes_get_one_line(bench, tiny, arguments, words):
    assert words in bench(*arguments.split(), status=1).err.splitlines()[-1]


def test_a_text_model_and_a_strangers_folder_are_refused(bench, tiny, tmp_path):
    assert "only text" in bench("--model", tiny_checkpoint("llama"), status=1).err
    (tmp_path / tiny).mkdir()
    assert "is not this preset" in bench("--preset", tiny, "--from-disk", tmp_path, status=1).err
