"""Machines that are not here, each imitated by what it tells a program."""

import importlib.util
import platform
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

import fastlook
from fastlook._kernels.compiler import Program, compile_program
from fastlook._kernels.launcher import Card, Launcher
from fastlook._ops import cuda_attention
from fastlook._ops.cuda import CudaOps
from fastlook._runtime import free_memory, memory
from fastlook._runtime.memory import GIB, MIB
from tests.support.checkpoints import tiny_checkpoint

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
A100 = Card(80, 108, 164 * 1024)


class NotingLauncher(Launcher):
    def __init__(self, card):
        super().__init__(card, CPU, torch.bfloat16, pdl=False)
        self.launched = []

    def _launch(self, kernel, grid):
        self.launched.append(kernel.name)


@pytest.mark.parametrize("is_built", [True, False], ids=["Linux", "Windows"])
def test_pytorchs_flash_attention_is_called_only_where_it_is_built(monkeypatch, is_built):
    calls = []
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: is_built)
    monkeypatch.setattr(cuda_attention, "_torch_flash", lambda q, *_, **__: calls.append(q) or q)
    ops, x = CudaOps(GPU, torch.bfloat16, NotingLauncher(A100)), torch.randn(6, 2, 16)
    monkeypatch.setattr(ops, "upload", torch.from_numpy)
    ops.attend_causal(x, x, x, SimpleNamespace(head_dim=16, window=None, scale=0.25))
    ops.attend_patches(x[None], x[None], x[None])
    ops.attend_windows(x, x, x, [2, 4])
    assert len(calls) == 3 * is_built


@pytest.mark.parametrize(
    ("release", "card", "table_on_host", "launched"),
    [
        ("6.8.0-45-generic", A100, True, ["copy_words"]),
        ("6.6.87.2-microsoft-standard-WSL2", A100, False, []),
        ("5.15.148-tegra", A100._replace(is_integrated=True), False, ["copy_words"]),
    ],
)
def test_kernels_touch_pinned_memory_only_where_it_works_and_helps(
    monkeypatch, release, card, table_on_host, launched
):
    monkeypatch.setattr(platform, "release", lambda: release)
    ops = CudaOps(CPU, torch.bfloat16, NotingLauncher(card))
    ops.download(torch.tensor([1, 2]).int())
    assert (ops.reads_host_memory, ops.launcher.launched) == (table_on_host, launched)


@pytest.mark.parametrize(("card", "target"), [(103, b"sm_100"), (110, b"sm_100"), (121, b"sm_120")])
def test_a_card_that_is_newer_than_nvrtc_gets_ptx(monkeypatch, card, target):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [75, 80, 86, 89, 90, 100, 101, 120]))
    ptx = compile_program(NotingLauncher(A100).complete(Program("elementwise.cu")), card)
    assert b".target %s\n" % target in ptx and b".entry copy_words" in ptx and ptx.endswith(b"\0")


@pytest.fixture
def cgroups(monkeypatch, tmp_path):
    """A host with 100 of 128 GiB free, and a function that puts this process in control groups."""
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB, total=128 * GIB)
    )
    monkeypatch.setattr(free_memory, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(free_memory, "_CGROUPS", tmp_path)

    def write(memberships, files):
        for name, text in {"memberships": memberships, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def version_2(folder, limit, used=3 * GIB, cached=GIB):
    stat = f"anon 1\nfile {used}\nactive_file {cached}\ninactive_file {cached}"
    return {f"{folder}memory.max": limit, f"{folder}memory.current": used, f"{folder}memory.stat": stat}


VERSION_1 = {
    "memory/memory.limit_in_bytes": 8 * GIB,
    "memory/memory.usage_in_bytes": 3 * GIB,
    "memory/memory.stat": f"inactive_file 0\ntotal_active_file {GIB}\ntotal_inactive_file {GIB}",
}


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", version_2("", 8 * GIB), (7, 8)),
        ("0::/pod/app", version_2("pod/", 8 * GIB) | version_2("pod/app/", "max"), (7, 8)),
        ("5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n0::/", VERSION_1, (7, 8)),
        ("0::/", version_2("", "max"), (100, 128)),
        ("0::/", version_2("", 512 * GIB), (100, 128)),
    ],
    ids=["container", "limit on a parent", "version 1", "no limit", "limit above the host"],
)
def test_a_containers_limit_is_seen_and_its_cached_files_are_free(cgroups, memberships, files, expected):
    cgroups(memberships, files)
    assert free_memory.free_and_total(CPU) == tuple(GIB * each for each in expected)


def test_a_model_that_would_be_killed_in_its_container_is_refused(cgroups):
    cgroups("0::/", version_2("", GIB, used=GIB - MIB // 8, cached=0))
    with pytest.raises(fastlook.LoadError, match=r"0\.00 GiB is available"):
        fastlook.load(tiny_checkpoint("llava"), device="cpu")


@pytest.mark.parametrize(("is_integrated", "free"), [(0, 10), (1, 100)])
def test_cached_files_are_free_memory_to_an_integrated_gpu(monkeypatch, cgroups, is_integrated, free):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=is_integrated)
    )
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10 * GIB, 128 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    assert memory.measure_memory(GPU)[0] // GIB == free
    assert memory.spare_bytes(GPU) == (free - 32) * GIB


def test_bench_measures_memory_on_windows(monkeypatch):
    spec = importlib.util.find_spec("fastlook._bench.memory")
    monkeypatch.setitem(sys.modules, "resource", None)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.sys = SimpleNamespace(platform="win32")
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(peak_wset=3 * GIB))
    assert module.PeakMemory(CPU, {}).gib() == 3
