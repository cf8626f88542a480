"""Videos to be watched: H.264 in .mp4, and .gif. Both lose some of the values."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from fusefield.tasks.data import Array
from fusefield.tasks.readers.extras import import_av

_USUAL_SECONDS = 1 / 25
_MAX_SECONDS = 1  # a time-lapse is not played in real time
_QUALITY = "12"  # x264's constant rate factor, where 18 is said to look lossless
_BT_601 = 6


def write_gif(
    path: Path, shape: tuple[int, ...], tiles: Iterable[Array], seconds: float | None
) -> None:
    import imageio.v3 as iio

    hundredths = max(round(100 * _played(seconds)), 2)  # viewers slow down anything shorter
    with path.open("wb") as file:
        frames = np.stack(list(_frames(shape, tiles)))
        iio.imwrite(
            file, frames, plugin="pillow", extension=".gif", duration=10 * hundredths, loop=0
        )


def write_mp4(
    path: Path, shape: tuple[int, ...], tiles: Iterable[Array], seconds: float | None
) -> None:
    """Through PyAV itself, since imageio can set neither the quality nor the colours' matrix."""
    av = import_av()
    rate = Fraction(1 / _played(seconds)).limit_denominator(1001)
    _, height, width, _ = shape
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate, {"crf": _QUALITY, "preset": "fast"})
        stream.width, stream.height = width, height
        stream.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
        stream.codec_context.colorspace = _BT_601  # which PyAV converts to; players would guess
        for frame in _frames(shape, tiles):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def _played(seconds: float | None) -> float:
    return seconds if seconds and seconds <= _MAX_SECONDS else _USUAL_SECONDS


def _frames(shape: tuple[int, ...], tiles: Iterable[Array]) -> Iterator[Array]:
    """In RGB, over black."""
    _, height, width, n_channels = shape
    waiting, n_waiting = [], 0
    for tile in tiles:
        colours = np.ma.filled(tile, 0)
        if n_channels % 2 == 0:
            colours = (colours[:, :-1] * (colours[:, -1:] / 255)).round().astype(np.uint8)
        waiting.append(np.broadcast_to(colours, (len(tile), 3)))
        n_waiting += len(tile)
        if n_waiting >= height * width:
            pixels, n_waiting = np.concatenate(waiting), n_waiting % (height * width)
            whole, rest = np.split(pixels, [len(pixels) - n_waiting])
            yield from np.ascontiguousarray(whole).reshape(-1, height, width, 3)
            waiting = [rest]
