"""A video file, through PyAV. Only the runs of packets behind the wanted frames are decoded, side by side."""

import io
import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import IO, Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from fastlook._errors import InputError
from fastlook._limits import Limits
from fastlook._media.cicp import Cicp, to_srgb
from fastlook._media.video.clip import Clip, Deadline, Frames, Pixels, Timeline, check_frame
from fastlook._media.video.runs import Packets, Run

# None of these is a playlist, and with no protocol allowed, nothing but the given file can be opened.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf", "protocol_whitelist": "none"}
_KINDS = "MP4, MOV, WebM, MKV, AVI, MPEG, FLV, Ogg, WMV, GIF and WebP"
_HIGHEST_RATE = 480  # a higher one is a time base, not a frame rate
_SLACK_SECONDS = 1.0  # by which a whole file's stated duration may exceed its packets'
_PADDING = 1.25  # decoders count their padding toward the limit on pixels
_COPIED = ("extradata", "width", "height", "pix_fmt", "bits_per_coded_sample", "reorder_depth", "codec_tag")


class Movie(Clip):
    def __init__(
        self, open_file: Callable[[], IO[bytes]], label: str, limits: Limits, deadline: Deadline
    ) -> None:
        super().__init__(label)
        self._open_file = open_file
        self._bounds = {"max_pixels": str(min(int(_PADDING * limits.max_video_pixels) + 2**16, 2**31 - 1))}
        with self._opened() as (stream, file_bytes):
            context = stream.codec_context
            # Where the bound stopped the probe, only the decoder's header says how large the frames are.
            check_frame(
                (context.width or context.coded_width, context.height or context.coded_height), label, limits
            )
            first = self._first_frame(stream, deadline)
            self._origin: int = first.pts or 0
            self._matrix = _display_matrix(first)
            self._range, self._colorspace = first.color_range, first.colorspace
            self._cicp = Cicp(first.color_primaries, first.color_trc)
            size = max(round(first.width * (stream.sample_aspect_ratio or 1)), 1), first.height
            check_frame(size, label, limits)
            seconds, rate = self._measure(stream, file_bytes, deadline)
        self.timeline = Timeline(size[:: 1 if self._matrix[0] else -1], max(round(seconds * rate), 1), rate)  # type: ignore[arg-type]

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, int]]:
        """The video stream, and the file's size."""
        label, container = self.label, None
        try:
            with self._open_file() as file:
                file_bytes = file.seek(0, io.SEEK_END)
                file.seek(0)
                with av.open(
                    file, "r", options=_OPTIONS | self._bounds, metadata_errors="ignore"
                ) as container:
                    cover = av.stream.Disposition.attached_pic
                    streams = [each for each in container.streams.video if not each.disposition & cover]
                    if not streams:
                        raise InputError(
                            f"{label} has sound or text, but no picture. Send a video.", "videos"
                        )
                    stream = best if (best := container.streams.best("video")) in streams else streams[0]
                    if stream.codec_context is None:
                        raise InputError(f"{label} has an unknown codec. Export it as H.264.", "videos")
                    yield stream, file_bytes
        except MemoryError:
            raise
        except (av.FFmpegError, OSError) as error:
            if container is None:
                raise InputError(
                    f"{label} is cut short, or is not a video. These work: {_KINDS}. Playlists do not.",
                    "videos",
                ) from error
            raise self._damaged(error.strerror or "it cannot be read") from error

    def _damaged(self, detail: str) -> InputError:
        return InputError(
            f"{self.label} is cut short or damaged ({detail}). Copy or export it again.", "videos"
        )

    def _first_frame(self, stream: Any, deadline: Deadline) -> Any:
        stream.codec_context.options, stream.codec_context.thread_type = dict(self._bounds), "SLICE"
        for packet in stream.container.demux(stream):
            deadline.check(self.label)
            with suppress(av.InvalidDataError):  # a recording may begin between keyframes
                for frame in packet.decode():
                    return frame
        raise self._damaged("no frame can be decoded")

    def _measure(self, stream: Any, file_bytes: int, deadline: Deadline) -> tuple[float, float]:
        """Seconds, and frames a second."""
        container, index = stream.container, stream.index_entries
        rates = [float(r) for r in (stream.average_rate, stream.guessed_rate) if r and r <= _HIGHEST_RATE]
        if len(rates) == 2 and rates[1] > 1.5 * rates[0]:  # a screen recording rests, and then moves fast
            del rates[0]
        if "mov" in container.format.name and stream.frames and stream.duration and rates and len(index):
            if (last := index[len(index) - 1]).pos + last.size > file_bytes:
                raise self._damaged("its last frames are missing")
            return float(stream.duration * stream.time_base), rates[0]

        # Other headers state no duration, or that of the longest stream. The last packets tell.
        stated = (container.duration or 0) / av.time_base
        if "avi" in container.format.name and rates:  # FFmpeg scales the duration to what is left of the file
            stated = max(stated, stream.frames * float(stream.time_base))
        start = float(self._origin * stream.time_base)
        for tail in (stated - _SLACK_SECONDS, 0) if stated > 2 * _SLACK_SECONDS else (0,):
            with suppress(av.FFmpegError):  # then it reads on from where it is
                container.seek(self._origin + int(tail / stream.time_base), stream=stream)
            times, end, any_end = self._scan(stream, deadline)
            if len(times) > 1:
                break
        if any_end < stated - _SLACK_SECONDS:
            raise self._damaged(f"it ends after {any_end:.1f} of {stated:.1f} seconds")
        span = max(times, default=0) - min(times, default=0)
        rate = rates[0] if rates else min((len(times) - 1) / span, _HIGHEST_RATE) if span else 1.0
        return max(end, max(times, default=0) + 1 / rate) - start, rate

    def _scan(self, stream: Any, deadline: Deadline) -> tuple[list[float], float, float]:
        """Of what is left: when each frame starts, when the last ends, and when the longest stream does."""
        times, end, any_end = [], 0.0, 0.0
        for packet in stream.container.demux():
            deadline.check(self.label)
            if packet.size and (pts := packet.dts if packet.pts is None else packet.pts) is not None:
                tick = float(packet.time_base)
                any_end = max(any_end, stop := (pts + (packet.duration or 0)) * tick)
                if packet.stream_index == stream.index:
                    times.append(pts * tick)
                    end = max(end, stop)
        return times, end, any_end

    def _decode(self, frames: Frames, deadline: Deadline) -> None:
        cores = self._threads
        with (
            self._opened() as (stream, _),
            ThreadPoolExecutor(cores) as converters,
            ThreadPoolExecutor(cores) as decoders,
        ):
            ticks = 1 / (self.timeline.rate * float(stream.time_base))
            # A little into each frame, since containers round their timestamps.
            times = [self._origin + (index + 0.25) * ticks for index in frames.indices]
            runs = Packets(stream, self._origin, lambda: deadline.check(self.label)).runs(times)
            pending: deque[Future[None]] = deque()
            try:
                first = list(islice(runs, cores))
                threads = math.ceil(cores / max(len(first), 1))
                for run in chain(first, runs):
                    decoder = self._decoder(stream.codec_context, threads)
                    pending.append(decoders.submit(self._run, run, decoder, frames, converters, deadline))
                    if len(pending) > 2 * cores:
                        pending.popleft().result()
                for each in pending:
                    each.result()
            except BaseException:
                deadline.expire()
                raise
        if not all(frames.digests):
            raise self._damaged("some frames are missing")

    def _decoder(self, model: Any, threads: int) -> Any:
        decoder: Any = av.CodecContext.create(model.name, "r")
        for name in _COPIED:
            with suppress(ValueError):  # a tag that is not text
                if value := getattr(model, name):
                    setattr(decoder, name, value)
        decoder.options, decoder.thread_type, decoder.thread_count = dict(self._bounds), "AUTO", threads
        return decoder

    def _run(
        self, run: Run, decoder: Any, frames: Frames, pool: ThreadPoolExecutor, deadline: Deadline
    ) -> None:
        wanted, pending, frame = deque(sorted(run.slots)), deque[Future[None]](), None
        last = max(at for at, packet in enumerate(run.packets) if packet.pts in run.slots)
        skips = decoder.name == "h264"  # in HEVC, a higher temporal layer may read a "non-reference" frame
        for packet in (*run.packets[: last + 1], None):
            deadline.check(self.label)
            if skips and packet is not None:
                decoder.skip_frame = "DEFAULT" if packet.pts in run.slots else "NONREF"
            for frame in decoder.decode(packet):
                slots = []
                while wanted and frame.pts is not None and wanted[0] <= frame.pts:
                    slots += run.slots[wanted.popleft()]
                if slots:
                    pending.append(pool.submit(self._put, frame, slots, frames))
                if len(pending) > 2:  # whole frames are large
                    pending.popleft().result()
        if wanted and frame is not None:  # a packet may only say that the frame before it stays
            self._put(frame, [slot for pts in wanted for slot in run.slots[pts]], frames)
        for each in pending:
            each.result()

    def _put(self, frame: Any, slots: list[int], frames: Frames) -> None:
        frame.color_range, frame.colorspace = self._range, self._colorspace  # the container may state them
        pixels = VideoReformatter().reformat(frame, format="rgb24", threads=1).to_ndarray()
        a, b, c, d = self._matrix
        upright = pixels[::d, ::a] if a else pixels.swapaxes(0, 1)[::b, ::c]
        frames.put(slots, np.ascontiguousarray(upright), None if self._cicp.is_srgb else self._to_srgb)

    def _to_srgb(self, pixels: Pixels) -> Pixels:
        return np.asarray(to_srgb(Image.fromarray(pixels), self._cicp))


def _display_matrix(frame: Any) -> tuple[int, int, int, int]:
    """The nearest quarter turn or mirroring: x shows at a * x + c * y, and y at b * x + d * y."""
    if (data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1, 0, 0, 1
    a, b, _, c, d = np.frombuffer(bytes(data), np.int32)[:5].tolist()
    sign = [-1 if value < 0 else 1 for value in (a, b, c, d)]
    return (sign[0], 0, 0, sign[3]) if abs(a) >= abs(b) else (0, sign[1], sign[2], 0)
