from tests.scheduling.simulation import Simulation


def simulation(pages=64, max_running=8, chunk_rows=64, **more):
    return Simulation(pages, pages, max_running, chunk_rows, runs_ahead=True, **more)


def steps(chunks):
    return [chunk[1:4] for chunk in chunks]


def test_a_long_prompt_is_read_in_chunks_beside_an_answer_that_goes_on():
    engine = simulation(chunk_rows=4)
    engine.add([0], 9)
    engine.turn()
    engine.add([1] * 7, 1)
    assert steps(engine.turn()) == [(1, 1, True), (0, 3, False)]
    assert steps(engine.turn()) == [(2, 1, True), (3, 3, False)]
    assert steps(engine.turn()) == [(3, 1, True), (6, 1, True)]


def test_a_follow_up_reuses_the_answer_too_and_always_computes_its_last_token():
    engine = simulation()
    first = engine.add([0, 1, 1], 4)
    engine.drain()
    follow_up, whole_pages = engine.add([*first.expected, 0], 1), engine.add(first.expected[:4], 1)
    engine.drain()
    assert (first.reused, follow_up.reused, whole_pages.reused) == (0, 6, 2)


def test_the_prefix_unused_for_longest_is_evicted_from_its_end():
    engine = simulation(pages=8)
    old, recent, newcomer = [2] * 6, [3] * 6, [4] * 4
    for prompt in (old, recent, newcomer):
        engine.add(prompt, 1)
        engine.drain()
    again = engine.add([*old, 0], 1)
    engine.drain()
    assert again.reused == 4


def test_the_cache_grows_before_anyone_is_preempted():
    for max_pages, preempts in ((11, False), (8, True)):
        engine = Simulation(4, max_pages, 8, 64, runs_ahead=True)
        engine.add([2], 10)
        engine.add([3], 10)
        engine.drain()
        assert (engine.pools[0].size, engine.scheduler.preemptions > 0) == (max_pages, preempts)


def test_failed_steps_halve_until_one_request_runs_alone():
    engine = simulation()
    for token in range(8):
        engine.add([token], 5)
    assert [len(engine.turn(fails=True)) for _ in range(4)] == [8, 4, 2, 1]
    assert len(engine.turn()) == 8


def test_batching_comes_back_after_a_failure_though_the_queue_never_empties():
    engine = simulation()
    engine.add([0], 2)
    engine.add([1], 2)
    engine.turn(fails=True)
    for token in range(8):
        engine.add([token], 20)
    assert [len(engine.turn()) for _ in range(7)] == [1, 1, 0, 1, 1, 0, 8]


def test_the_cache_grows_for_idle_prefixes_only_while_memory_is_to_spare():
    for spare, reused in ((True, 6), (False, 0)):
        engine = Simulation(8, 64, 8, 64, runs_ahead=True, spare=spare)
        for _ in range(2):
            chats = []
            for token in range(2, 8):
                chats.append(engine.add([token] * 7, 1))
                engine.drain()
        assert [chat.reused for chat in chats] == [reused] * 6
        engine.clear_caches()
        assert engine.pools[0].size == 8


def test_a_window_frees_its_pages_and_a_follow_up_still_finds_its_prefix():
    engine = simulation(pages=10, chunk_rows=4, windows=(5,))
    first = engine.add([0, 1] * 20, 30)
    engine.drain()
    follow_up = engine.add([*first.expected, 0], 1)
    engine.drain()
    assert (follow_up.reused, engine.scheduler.preemptions) == (68, 0)


def test_pictures_are_encoded_together_within_the_budget_while_an_answer_goes_on():
    engine = simulation()
    answer = engine.add([0], 9)
    engine.turn()
    for token, cost in enumerate((2, 2, 1, 9, 1), 2):
        engine.add([token] * 4, 1, [(1, 3, cost)])
    assert all(engine.turn()[0].sequence is answer for _ in range(4))
    assert [[item.cost for item in items] for items in engine.encoded[1:]] == [[2, 2], [1], [9], [1]]


def test_a_picture_that_the_prefix_cache_covers_is_not_encoded():
    engine = simulation()
    for _ in range(2):
        engine.add([2, 3, 3, 4, 5], 1, [(1, 3, 1)])
        engine.drain()
    assert sum(map(len, engine.encoded)) == 1
