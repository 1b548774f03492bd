import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from fastlook._scheduling.pages import PagePool
from fastlook._scheduling.scheduler import Scheduler
from tests.scheduling.simulation import PAGE, Simulation

CONTEXT = 8 * PAGE
PROMPTS = st.lists(st.integers(0, 1), min_size=1, max_size=CONTEXT - 4)


class Machine(RuleBasedStateMachine):
    @initialize(
        first_pages=st.integers(2, 9),
        max_pages=st.integers(9, 20),
        max_running=st.sampled_from([4, 8, 2, 1]),
        chunk_rows=st.sampled_from([7, 24, 3, 1]),
        runs_ahead=st.booleans(),
        windows=st.sampled_from([(None,), (3, None), (4,), (None, 1), ("recurrent", None)]),
        two_way=st.booleans(),
        mixed_rows=st.sampled_from([None, 1]),
        spare=st.booleans(),
    )
    def start(self, **sizes):
        self.simulation = Simulation(**sizes)
        self.asked = []

    @rule(
        prompts=st.lists(PROMPTS, min_size=1, max_size=3),
        max_tokens=st.integers(1, CONTEXT),
        cost=st.integers(0, 6),
    )
    def ask(self, prompts, max_tokens, cost=0):
        for prompt in prompts:
            media = [(at, at + 3, cost) for at in range(1, len(prompt) - 3, 4) if cost]
            self.asked.append(self.simulation.add(prompt, min(max_tokens, CONTEXT + 1 - len(prompt)), media))

    @precondition(lambda self: self.asked)
    @rule(back=st.integers(0, 9), kept=st.integers(1, CONTEXT - 1), token=st.integers(0, 1))
    def follow_up(self, back, kept, token):
        prompt = [*self.asked[-1 - back % len(self.asked)].expected[:kept], token]
        self.ask([prompt], 4)

    @rule(
        prompt=PROMPTS,
        endings=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=4), min_size=1, max_size=3),
        adapter=st.integers(0, 1),
    )
    def score(self, prompt, endings, adapter):
        media = [(len(prompt) - 3, len(prompt), 1)] * (len(prompt) > 3)
        trunk = self.simulation.add(prompt, 1, media)
        trunk.is_awaited, trunk.adapter = True, adapter
        for ending in endings:
            branch = self.simulation.add(prompt + ending, 1, media)
            branch.trunk, branch.prompt_length, branch.adapter = trunk, len(prompt), adapter

    @rule(turns=st.integers(1, 8))
    def run(self, turns):
        for _ in range(turns):
            self.simulation.turn()
            self.simulation.check()

    @rule()
    def fail_a_step(self):
        self.simulation.turn(fails=True)

    @precondition(lambda self: self.simulation.live)
    @rule(index=st.integers(0, 9))
    def cancel(self, index):
        self.simulation.end(self.simulation.live[index % len(self.simulation.live)])

    @rule()
    def clear_caches(self):
        self.simulation.clear_caches()

    @invariant()
    def every_page_has_its_owners(self):
        self.simulation.check()

    def teardown(self):
        if hasattr(self, "simulation"):
            self.simulation.drain()


def explore(examples):
    limits = settings(
        max_examples=examples, stateful_step_count=30, phases=[Phase.generate], report_multiple_bugs=False
    )
    run_state_machine_as_test(Machine, settings=limits)


def test_no_page_is_leaked_or_doubly_owned_and_no_request_starves():
    explore(150)


def leak_the_last_page(real):
    return lambda pool, pages: real(pool, pages[:-1])


def ignore_what_came_before(real):
    def find_prefix(scheduler, sequence):
        found, first = real(scheduler, sequence), scheduler._roots[0].children
        rest = sequence.tokens[len(found) * PAGE : -1]
        return found + [
            prefix
            for tokens, prefix in first.items()
            if list(tokens) == rest[:PAGE] and len(prefix.pages) == len(scheduler.pools)
        ]

    return find_prefix


def free_a_page_too_soon(real):
    return lambda scheduler, pool, pages: real(scheduler, pool, pages + 1)


def keep_no_state_for_the_next_step(real):
    return lambda scheduler, sequence, end, drafted: real(scheduler, sequence, end, -2 * PAGE)


def share_a_page_before_it_is_written(real):
    def advance(scheduler, sequence, *rest):
        chunk = real(scheduler, sequence, *rest)
        scheduler._publish(sequence)
        return chunk

    return advance


def send_the_preempted_to_the_back(real):
    def preempt(scheduler, sequence):
        real(scheduler, sequence)
        scheduler.waiting.rotate(-1)

    return preempt


def trust_a_failed_steps_pages(real):
    def retry(scheduler, failed):
        for sequence in scheduler.running:
            scheduler._publish(sequence)
        scheduler.forget_prefixes = lambda *_: None
        real(scheduler, failed)

    return retry


@pytest.mark.parametrize(
    ("owner", "method", "fault"),
    [
        (PagePool, "release", leak_the_last_page),
        (Scheduler, "_find_prefix", ignore_what_came_before),
        (Scheduler, "_first_page", free_a_page_too_soon),
        (Scheduler, "_pages_short", keep_no_state_for_the_next_step),
        (Scheduler, "_is_encoded", lambda real: lambda *_: True),
        (Scheduler, "_advance", share_a_page_before_it_is_written),
        (Scheduler, "_preempt", send_the_preempted_to_the_back),
        (Scheduler, "retry", trust_a_failed_steps_pages),
    ],
)
def test_a_planted_fault_is_found(owner, method, fault, monkeypatch):
    monkeypatch.setattr(owner, method, fault(getattr(owner, method)))
    with pytest.raises(AssertionError):
        explore(150)
