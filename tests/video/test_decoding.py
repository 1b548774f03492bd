"""Clips as people have them."""

import io
import itertools
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from fastlook import InputError, LimitError, Limits
from fastlook._media.cache import PictureReader
from fastlook._media.video import clip as clip_module
from fastlook._media.video import runs
from fastlook._media.video.clip import Deadline
from fastlook._media.video.reader import ClipReader, open_clip
from tests.video.clips import all_frames, encode, number_of, numbered

NUMBERS = [numbered(number) for number in range(300)]


def decoded(clip, indices):
    def resize(pixels, size):
        return np.asarray(Image.fromarray(pixels).resize(size))

    return clip.frames(indices, clip.timeline.size, resize, Deadline(Limits())).pixels


@pytest.mark.parametrize(
    "making",
    [
        {"options": {"g": "25"}},
        {"options": {"g": "1000", "sc_threshold": "0"}},
        {"options": {"x264-params": "keyint=20:open-gop=1:scenecut=0:b-adapt=0"}},
        {"options": {"g": "25"}, "muxing": {"movflags": "frag_keyframe+empty_moov"}},
        {"options": {"g": "25"}, "kind": "matroska"},
        {"options": {"g": "25"}, "kind": "mpegts"},
        {"options": {"g": "25"}, "kind": "flv"},
        {"options": {"g": "25"}, "codec": "libx265"},
        {"codec": "mpeg4", "kind": "avi"},
        {"codec": "libvpx-vp9", "kind": "webm", "options": {"g": "25", "cpu-used": "8"}},
        {
            "codec": "libvpx",
            "kind": "webm",
            "muxing": {"live": "1"},
            "options": {"deadline": "realtime"},
        },  # as a browser records: no duration
    ],
    ids=str,
)
def test_the_very_frames_are_found(making):
    clip = open_clip(data := encode(NUMBERS, **making))
    assert (clip.timeline.frames, clip.timeline.rate, clip.timeline.size) == (300, 10, (80, 48))
    for indices in ([0, 1, 2, 2, 19, 20, 24, 25, 26, 79, 139, 200, 298, 299], [150], list(range(37, 64))):
        assert list(map(number_of, decoded(clip, indices))) == indices
    if "live" not in str(making):
        np.testing.assert_array_equal(decoded(clip, [58, 171]), all_frames(data)[0][[58, 171]])


def test_work_follows_the_frames_taken_and_not_the_clips_length(monkeypatch):
    read, counts = runs.Packets._read, []

    def counted(packets):
        for packet in read(packets):
            counts[-1] += 1
            yield packet

    monkeypatch.setattr(runs.Packets, "_read", counted)
    for length in (300, 3000):
        clip = open_clip(
            encode(NUMBERS * (length // 300), options={"g": "10", "preset": "ultrafast", "sc_threshold": "0"})
        )
        counts.append(0)
        decoded(clip, list(range(55, length, length // 5)))
    assert counts[0] == counts[1] < 50


@pytest.mark.parametrize("kind", ["mp4", "matroska"])
def test_a_variable_rate_is_sampled_by_time(kind):
    times = [*range(0, 1000, 100), 3000, *range(6000, 7000, 100)]
    clip = open_clip(encode(NUMBERS[: len(times)], kind=kind, times=times, options={"bf": "0"}))
    assert clip.timeline.seconds == pytest.approx(7, abs=0.15)
    indices = [round(seconds * clip.timeline.rate) for seconds in (0, 2, 4, 5.5, 6.5)]
    assert list(map(number_of, decoded(clip, indices))) == [0, 9, 10, 10, 16]


@pytest.mark.parametrize(
    ("degrees", "mirrored"), [(90, False), (-90, False), (180, False), (0, True), (90, True)]
)
def test_a_phones_rotation(degrees, mirrored):
    stored = np.zeros((48, 80, 3), np.uint8)
    stored[:16, :32] = 255
    clip = open_clip(
        encode([stored] * 2, edit=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored))
    )
    shown = np.rot90(stored, degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.abs(decoded(clip, [1])[0].astype(int) - shown).mean() < 2


def test_pixels_that_are_not_square():
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    clip = open_clip(encode(NUMBERS[:9], edit=widen))
    assert clip.timeline.size == (160, 48) and number_of(decoded(clip, [7])[0]) == 7


@pytest.mark.parametrize(("transfer", "paper_white"), [(16, 148), (18, 191)], ids=["PQ", "HLG"])
def test_ten_bit_hdr_is_not_washed_out(transfer, paper_white):
    def mark(stream):
        stream.pix_fmt = "yuv420p10le"
        context = stream.codec_context
        context.color_trc, context.color_primaries, context.colorspace = transfer, 9, 9

    clip = open_clip(
        encode([frame // 255 * paper_white for frame in NUMBERS[:6]], codec="libx265", edit=mark)
    )
    frame = decoded(clip, [5])[0]
    assert number_of(frame) == 5 and frame[24, 4].min() > 235 and frame[24, 60].max() < 10


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_an_animation_keeps_its_timing(kind):
    first, *rest = map(Image.fromarray, NUMBERS[1:5])
    first.save(file := io.BytesIO(), kind, save_all=True, append_images=rest, duration=[100, 500, 200, 200])
    clip = open_clip(file.getvalue())
    assert (clip.timeline.frames, clip.timeline.rate) == (10, 10)
    assert list(map(number_of, decoded(clip, list(range(10))))) == [1, 2, 2, 2, 2, 2, 3, 3, 4, 4]


@pytest.mark.parametrize(
    "making",
    [{}, {"muxing": {"movflags": "faststart"}}, {"kind": "matroska"}, {"kind": "avi", "codec": "mpeg4"}],
    ids=str,
)
def test_a_cut_off_file_is_refused(making, tmp_path):
    whole = encode(NUMBERS, file=tmp_path / "clip", **making)
    with pytest.raises(InputError, match="cut short") as caught:
        open_clip(whole[: len(whole) * 3 // 4])
    assert caught.value.param == "videos"


def test_sound_alone_is_refused():
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), format="fltp", layout="mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    with pytest.raises(InputError, match="no picture"):
        open_clip(file.getvalue())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"),
        ("list.ffconcat", "ffconcat version 1.0\nfile other.ts\n"),
    ],
)
def test_a_playlist_is_not_followed(name, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encode(NUMBERS[:30], kind="mpegts", file=tmp_path / "other.ts")
    (playlist := tmp_path / name).write_text(text.format(tmp_path / "other.ts"))
    with av.open(name) as followed:
        assert next(followed.decode(video=0))
    with pytest.raises(InputError, match="Playlists"):
        open_clip(playlist)


def test_limits(monkeypatch):
    data = encode([numbered(1, (640, 480))] * 3)
    with pytest.raises(LimitError, match=r"The video is larger .* max_video_bytes"):
        open_clip(data, Limits(max_video_bytes=100))
    for most in (640 * 480 - 1, 1000):
        with pytest.raises(LimitError, match="max_video_pixels"):
            open_clip(data, Limits(max_video_pixels=most))
    assert len(decoded(open_clip(data, Limits(max_video_pixels=640 * 480, max_image_bytes=1)), [2])) == 1
    clip, ticks = open_clip(encode(NUMBERS)), itertools.count()
    monkeypatch.setattr(clip_module, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    with pytest.raises(LimitError, match="max_video_decode_seconds"):
        decoded(clip, list(range(300)))


def test_a_large_file_is_read_in_place_until_it_changes(tmp_path):
    reader, path = ClipReader(Limits(), PictureReader(Limits())), tmp_path / "clip.mp4"
    padding = (2**21).to_bytes(4) + b"free" + bytes(2**21 - 8)
    path.write_bytes(encode(NUMBERS[:10]) + padding)
    first = reader.open(path)
    assert reader.open(str(path)) is first and reader._recent[0].cost == 0
    path.write_bytes(encode(NUMBERS[10:30]) + padding)
    assert number_of(decoded(reader.open(path), [3])[0]) == 13
