"""Video files, which imageio decodes through PyAV."""

from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from fusefield.tasks.data import Raster
from fusefield.tasks.geometry import Geometry
from fusefield.tasks.readers import frames, limits
from fusefield.tasks.readers.extras import import_av

# FFmpeg also takes playlists, and would open the files and addresses that they name.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegvideo,mpegts,flv,ogg,asf"}
_PIXEL_FORMATS = {1: ("gray", "gray16le"), 3: ("rgb24", "rgb48le"), 4: ("rgba", "rgba64le")}
_MAX_MISSING_SECONDS = 0.5


@dataclass(frozen=True)
class _Survey:
    """What imageio does not tell, or tells of some containers only."""

    n_frames: int
    seconds: float
    n_channels: int
    is_deep: bool
    quarter_turns: int


def read_video(file: BinaryIO, kind: str | None) -> Raster:
    import imageio.v3 as iio

    av = import_av()
    options: Any = {"plugin": "pyav", "container_options": _OPTIONS}
    try:
        survey = _survey(av, file, kind)
        file.seek(0)
        pixel_format = _PIXEL_FORMATS[survey.n_channels][survey.is_deep]
        with iio.imopen(file, "r", **options) as video:
            decoded = (np.atleast_3d(frame) for frame in video.iter(format=pixel_format))
            values = frames.stacked(decoded, [f"frame {i + 1}" for i in range(survey.n_frames)])
    except av.FFmpegError as error:
        raise ValueError(
            f"it is incomplete, or a kind of video that FFmpeg cannot decode ({error.strerror})"
        ) from error
    values = np.rot90(values, survey.quarter_turns, axes=(1, 2))
    if kind == "image":
        return Raster(values[0], ".png")
    suffix = ".tif" if survey.is_deep or survey.n_channels == 4 else ".mp4"
    return Raster(values, suffix, geometry=Geometry("XYT", seconds=survey.seconds), is_video=True)


def _survey(av: Any, file: BinaryIO, kind: str | None) -> _Survey:
    with av.open(file, "r", container_options=_OPTIONS) as container:
        if not container.streams.video:
            raise ValueError("it has no video track")
        stream = container.streams.video[0]
        if stream.codec_context is None:
            raise ValueError("FFmpeg has no decoder for its video track")
        limits.check_picture(stream.width, stream.height)
        first, times, end = None, [], 0.0
        for packet in container.demux():
            if packet.size and packet.pts is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream:
                times += [packet.pts] * bool(packet.size)
                first = first or next(iter(packet.decode()), None)
        if first is None:
            raise EOFError("no frame can be decoded")
        known = [time for time in times if time is not None]
        if len(known) == len(times) > 1 and max(known) > min(known):
            seconds = float((max(known) - min(known)) * stream.time_base) / (len(times) - 1)
        else:
            seconds = float(1 / (stream.guessed_rate or 25))
        declared = (container.duration or 0) / av.time_base
        if known and declared > end + seconds + _MAX_MISSING_SECONDS:
            raise EOFError(f"it ends after {end:.1f} of its {declared:.1f} seconds")
        if (
            "mov" in container.format.name
            and len(times) < stream.frames
            and declared > end + seconds
        ):
            raise EOFError(f"it has {len(times):,} of its {stream.frames:,} frames")
        parts = first.format.components
        is_grey = len(parts) == 1 and not first.format.has_palette
        n_channels = 4 if any(part.is_alpha for part in parts[1:]) else 1 if is_grey else 3
        is_deep = max(part.bits for part in parts) > 8
        n_frames = 1 if kind == "image" else len(times)
        return _Survey(n_frames, seconds, n_channels, is_deep, round(first.rotation / 90))
