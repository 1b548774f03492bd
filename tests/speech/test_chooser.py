"""Drawing codes from given logits, and the delay pattern. No network runs."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastlook._ops.reference import Ops
from fastlook._speech.sampler import Draws, FrameChooser, Repeats
from tests.speech import tiny
from tests.speech.tiny import BEGIN, BOOKS, CODEBOOKS, END


def chosen(logits, draws, steps, earlier=None, repeats=None):
    """The frames that constant logits give, once the pattern's start has passed."""
    chooser = FrameChooser(CODEBOOKS, repeats or Repeats(), Ops(torch.device("cpu"), torch.float32))
    chooser.reset(draws, np.empty((0, BOOKS), np.int32) if earlier is None else earlier)
    frames = []
    for _ in range(steps):
        chooser.choose(logits.expand(BOOKS, -1))
        frames.append(chooser.frame.tolist())
    return np.array(frames)


def two_codes():
    """Code 3 is a little likelier than code 5, and nothing else can be drawn."""
    logits = torch.full((END + 1,), -torch.inf)
    logits[3], logits[5] = np.log(0.6), np.log(0.4)
    return logits


def test_only_a_repeated_code_is_drawn_again_and_from_the_plain_distribution():
    frames = chosen(two_codes(), Draws(), 400, repeats=Repeats(window=3, limit=2))[BOOKS:]
    repeated = sum(frames[back : back - 3] == 3 for back in range(3)) >= 2
    assert (frames[3:][~repeated] == 3).all()
    assert (frames[3:][repeated] == 5).mean() == pytest.approx(0.4, abs=0.03)
    assert (chosen(two_codes(), Draws(redraw_repeats=False), 40)[BOOKS:] == 3).all()
    assert (chosen(two_codes(), Draws(), 40, repeats=Repeats(window=0, limit=1))[BOOKS:] == 3).all()


def test_the_voices_last_frames_count_as_repeats_and_begin_codes_never_do():
    def first_codes(logits, earlier):
        return {chosen(logits, Draws(seed=seed), 1, earlier)[0, 0] for seed in range(20)}

    assert first_codes(two_codes(), np.full((2, BOOKS), 3)) == {3, 5}
    assert first_codes(two_codes(), np.full((2, BOOKS), 4)) == {3}
    mostly_begin = two_codes()
    mostly_begin[BEGIN] = 0.0
    assert first_codes(mostly_begin, np.full((7, BOOKS), BEGIN)) == {BEGIN}


def test_draws_follow_the_temperature_and_are_independent_between_frames_and_codebooks():
    threes = chosen(two_codes(), Draws(temperature=0.5, redraw_repeats=False), 600)[BOOKS:] == 3
    share = 0.36 / (0.36 + 0.16)
    assert threes.mean() == pytest.approx(share, abs=0.02)
    assert (threes[1:] & threes[:-1]).mean() == pytest.approx(share**2, abs=0.03)
    assert (threes[:, 1:] & threes[:, :-1]).mean() == pytest.approx(share**2, abs=0.03)


@given(st.integers(0, 30), st.integers(1, 40))
def test_aligning_undoes_the_delay_even_when_frames_are_cut_short(length, kept):
    codes = tiny.random_frames(length)
    frames = CODEBOOKS.delayed(codes)
    np.testing.assert_array_equal(CODEBOOKS.aligned(frames[:kept]), codes[: max(kept - BOOKS, 0)])
