"""Measures every speed and accuracy figure of docs/benchmarks.md, into docs/figures, and draws the chart."""

import argparse
import os
import subprocess
import sys
import tempfile

from chart import DOCS, draw_chart

REFERENCE = "--preset llava-next-7b"
BRIEF = "--runs 1 --max-tokens 8"
RACED = ("qwen3-vl-8b", "qwen3.5-9b", "qwen3.6-35b-a3b", "gemma-4-e4b", "gemma-4-26b-a4b")
OTHERS = ("qwen2.5-vl-7b", "qwen3-vl-2b", "qwen3.5-0.8b", "smolvlm-256m", "higgs-audio-3b")
CAPPED = "--quantize int4 --max-memory 23GiB"
# The first run finds the kernel cache empty, and the second finds it full.
GPU_RUNS = {
    "bf16-cold": f"{REFERENCE} {BRIEF}",
    "bf16": f"{REFERENCE} --sampled --schema --requests 256",
    "bf16-eager": f"{REFERENCE} --runs 1 --peer transformers-eager",
    "bf16-peer": f"{REFERENCE} --runs 1 --peer transformers",
    "int4": f"{REFERENCE} --quantize int4 --context 4096 --sampled --schema",
    "int8": f"{REFERENCE} --quantize int8 --context 4096",
    "fp8": f"{REFERENCE} --quantize fp8 --context 4096",
    "fp16-capped": f"{REFERENCE} --dtype float16 --context 4096 --max-memory 15.5GiB",
    "bf16-from-disk": f"{REFERENCE} {BRIEF} --from-disk SCRATCH/weights",
    "int4-from-disk": f"{REFERENCE} {BRIEF} --from-disk SCRATCH/weights --quantize int4",
    **{name: f"--preset {name} --http" for name in RACED},
    **{name: f"--preset {name}" for name in OTHERS},
    **{f"{name}-int4": f"--preset {name} --quantize int4" for name in ("qwen3.5-9b", "gemma-4-e4b")},
    **{f"{name}-int4": f"--preset {name} {CAPPED}" for name in ("qwen3.5-27b", "qwen3.6-35b-a3b")},
    "gemma-4-31b-int4": f"--preset gemma-4-31b {CAPPED} --context 16384",
    "qwen3-vl-8b-nf4": "--preset qwen3-vl-8b --quantize nf4",
    "qwen3.5-9b-mtp": "--preset qwen3.5-9b --draft mtp --speculate 3 --runs 1",
    "qwen3.5-9b-int4-mtp": "--preset qwen3.5-9b --quantize int4 --draft mtp --speculate 3 --runs 1",
    "qwen3.6-35b-a3b-mtp": "--preset qwen3.6-35b-a3b --draft mtp --speculate 2 --runs 1",
    "gemma-4-e4b-assistant": "--preset gemma-4-e4b --draft assistant --speculate 4 --runs 1",
    "qwen3-vl-8b-adapters": "--preset qwen3-vl-8b --labels 20 --adapters 8 --max-tokens 128",
    "qwen3-vl-8b-c32": "--preset qwen3-vl-8b --adapters 8 --load c32",
    "qwen3-vl-8b-loads": "--preset qwen3-vl-8b --load c128 --load phone",
    "int4-c32": f"{REFERENCE} --quantize int4 --load c32",
    **{f"{name}-c32": f"--preset {name} --load c32" for name in ("qwen3.5-9b", "qwen3.6-35b-a3b")},
    "qwen3-vl-2b-pages": "--preset qwen3-vl-2b --load pages",
    "qwen3-vl-2b-fp8-pages": "--preset qwen3-vl-2b --kv-dtype fp8 --load pages",
    "qwen3-vl-8b-video": "--preset qwen3-vl-8b --video --context 32768",
    "glm-ocr": "--preset glm-ocr --pages 500 --max-tokens 1024 --runs 1",
}
ON_CPU = "--device cpu --peer transformers-eager"
SMOLVLM = f"--model HuggingFaceTB/SmolVLM-256M-Instruct {ON_CPU} --max-tokens 65"
CPU_RUNS = {
    "cpu-bf16": SMOLVLM,
    "cpu-int8": f"{SMOLVLM} --quantize int8",
    "cpu-int4": f"{SMOLVLM} --quantize int4 --runs 1",
    "cpu-qwen3.5-0.8b": f"--preset qwen3.5-0.8b {ON_CPU} --runs 1 --max-tokens 33 --context 2048",
}
RUNS = GPU_RUNS | CPU_RUNS
# These need a GPU too, and print text.
REPORTS = {
    "speculation": "scripts/speculation.py cost",
    "graph-runner": "examples/graph_runner.py",
    "accuracy": "-m pytest -vs --no-header --disable-warnings tests/gpu/test_full_size.py",
}


def measure(names: list[str]) -> list[str]:
    """Returns the names of the runs that failed."""
    failed = []
    (DOCS / "figures").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        # NVRTC keeps its results too, in the driver's cache.
        environment = os.environ | {
            name: f"{scratch}/{name}" for name in ("FASTLOOK_CACHE", "CUDA_CACHE_PATH")
        }
        for name in names:
            arguments = REPORTS.get(name) or f"-m fastlook bench --json {RUNS[name]}"
            command = [sys.executable, *(word.replace("SCRATCH", scratch) for word in arguments.split())]
            print(f"== {name}", file=sys.stderr, flush=True)
            run = subprocess.run(command, cwd=DOCS.parent, env=environment, stdout=subprocess.PIPE)
            if run.stdout:
                (DOCS / "figures" / f"{name}.{'txt' if name in REPORTS else 'json'}").write_bytes(run.stdout)
            if run.returncode:
                failed.append(name)
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="RUN", help=f"only these of {', '.join(RUNS | REPORTS)}")
    parser.add_argument("--cpu", action="store_true", help="the CPU's runs, in place of the GPU's")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - (RUNS | REPORTS).keys():
        parser.error(f"no such run: {', '.join(sorted(unknown))}")
    names = arguments.names or list(CPU_RUNS if arguments.cpu else GPU_RUNS | REPORTS)
    if failed := measure(names):
        sys.exit(f"These runs failed: {', '.join(failed)}")
    draw_chart()
