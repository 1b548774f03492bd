import json

from fastlook._bench import video_run
from fastlook._bench.presets import PRESETS
from tests.bench.test_full_size import narrowed
from tests.support.command import run


def test_both_sides_get_the_same_frames_and_tokens(monkeypatch):
    monkeypatch.setitem(PRESETS, "tiny", narrowed("qwen3-vl-8b"))
    monkeypatch.setattr(video_run, "SIZE", (128, 72))
    monkeypatch.setattr(video_run, "SECONDS", 4)
    done = run(
        "bench", "--video", "--preset", "tiny", "--device", "cpu", "--runs", "1", "--context", 1024, "--json"
    )
    assert done.status == 0, done.err
    result = json.loads(done.out)
    peer = result["peers"]["transformers eager"]
    assert result["frames"] == 8 and result["prompt_tokens"] == peer["prompt_tokens"]
    assert result["followup_cached_tokens"] > result["prompt_tokens"] - 32
    assert result["ttft_speedup"] == peer["ttft_ms"] / result["ttft_ms"]
