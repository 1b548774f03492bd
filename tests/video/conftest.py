import pytest

import fastlook

pytest.importorskip("av")


@pytest.fixture(scope="package")
def watcher():
    from tests.video.clips import video_checkpoint

    with fastlook.load(video_checkpoint("qwen3_vl"), device="cpu", dtype="float32", context=1024) as model:
        yield model
