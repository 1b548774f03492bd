import pytest

import fastlook
from tests.video.clips import video_checkpoint


@pytest.fixture(scope="package")
def watcher():
    with fastlook.load(video_checkpoint("qwen3_vl"), device="cpu", dtype="float32", context=1024) as model:
        yield model
