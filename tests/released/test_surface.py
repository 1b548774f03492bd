"""A program that was written against a release keeps working. The pinned files never change."""

import json
from pathlib import Path

import pytest

from tests.released.surface import surface

RELEASES = sorted(Path(__file__).parent.glob("*.json"))


def required(facts):
    return {fact for fact in facts if fact.endswith(")") and "=" not in fact and "variadic" not in fact}


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_released_names_arguments_flags_and_routes_remain(release):
    pinned, current = set(json.loads(release.read_text())), set(surface())
    assert not pinned - current
    assert not {fact for fact in required(current) - pinned if fact.partition("(")[0] in pinned}
