"""The peak on a GPU, against a stand-in for the driver and for PyTorch's allocator."""

import os
import threading
from types import SimpleNamespace

import pynvml
import pytest
import torch

from fastlook._bench import machine
from fastlook._bench.memory import PeakMemory, survey_cards

GIB = 2**30
CUDA = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    """Sizes in GiB. Another program holds 3."""
    card = SimpleNamespace(context=0, reserved=0, most_reserved=0, pid=os.getpid(), asked=threading.Event())

    def ours():
        return (card.context + card.reserved) * GIB

    def processes(handle):
        found = [
            SimpleNamespace(pid=card.pid, usedGpuMemory=ours()),
            SimpleNamespace(pid=-1, usedGpuMemory=3 * GIB),
        ]
        card.asked.set()
        return found

    properties = SimpleNamespace(uuid="abc", name="Card", total_memory=80 * GIB, major=9, minor=0)
    for module, functions in {
        pynvml: {
            "nvmlInit": lambda: None,
            "nvmlSystemGetDriverVersion": lambda: "580",
            "nvmlDeviceGetCount": lambda: 1,
            "nvmlDeviceGetHandleByIndex": lambda index: "handle",
            "nvmlDeviceGetUUID": lambda handle: "GPU-abc",
            "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(used=3 * GIB + ours()),
            "nvmlDeviceGetComputeRunningProcesses": processes,
        },
        torch.cuda: {
            "get_device_properties": lambda device: properties,
            "memory_reserved": lambda device: card.reserved * GIB,
            "max_memory_reserved": lambda device: card.most_reserved * GIB,
            "mem_get_info": lambda device: (77 * GIB - ours(), 80 * GIB),
        },
    }.items():
        for name, function in functions.items():
            monkeypatch.setattr(module, name, function)
    return card


@pytest.mark.parametrize(
    ("pid", "method"), [(os.getpid(), "this process"), (0, "growth")], ids=["host", "container"]
)
def test_the_peak_has_the_context_and_what_came_and_went_between_samples(card, pid, method):
    memory = PeakMemory(CUDA, survey_cards())
    card.pid, card.context, card.reserved, card.most_reserved = pid, 1, 10, 12
    assert memory.gib() == 13 and method in memory.method
    card.context = 2  # graphs, made after the allocator's peak had passed
    assert memory.gib() == 13


def test_memory_outside_the_allocator_is_seen_while_sampling(card):
    memory = PeakMemory(CUDA, survey_cards())
    card.context = 5
    with memory.sampling():
        assert card.asked.wait(30)
    card.context = 1
    assert memory.gib() == 5


def test_without_the_drivers_library_the_whole_card_is_counted_and_named(card):
    card.context = 1
    memory = PeakMemory(CUDA, {})
    assert (memory.gib(), memory.method) == (4, "all memory in use on the card")


def test_a_result_names_its_card(card):
    assert (
        machine.hardware(CUDA).items()
        >= {"gpu": "Card", "gpu_memory_gib": 80, "sm": "90", "driver": "580"}.items()
    )
