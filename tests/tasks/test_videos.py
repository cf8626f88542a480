"""Videos, animations and folders of frames."""

from pathlib import Path

import av
import imagecodecs
import numpy as np
import pytest
from PIL import Image

from commands import fit, read_json, workspace  # noqa: F401
from fusefield.cli import main
from fusefield.tasks.errors import TaskError
from fusefield.tasks.readers import limits, read_data
from fusefield.tasks.writers import write_raster

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

COLOURS = np.uint8([[200, 30, 30], [30, 200, 30], [30, 30, 200], [128, 128, 128]])
FRAMES = np.broadcast_to(COLOURS[:, None, None], (4, 16, 32, 3)).copy()
NOISE = np.random.default_rng(0).integers(2**16, size=(4, 16, 32, 3), dtype=np.uint16)


def read(name, kind=None):
    return read_data(Path(name), kind)


def write_video(name, frames=FRAMES, codec="libx264", stored="yuv420p", turn=0, **options):
    with av.open(name, "w", options=options) as container:
        stream = container.add_stream(codec, 10)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], stored
        stream.codec_context.colorspace = 1  # BT.709, which is not FFmpeg's default
        if turn:
            stream.set_display_rotation(turn)
        for each in frames:
            frame = av.VideoFrame.from_ndarray(each, "rgb24" if each.itemsize == 1 else "rgb48le")
            container.mux(stream.encode(frame.reformat(format=stored, dst_colorspace="ITU709")))
        container.mux(stream.encode())


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx-vp9")])
def test_a_video_has_its_colours_and_its_rate(name, codec):
    write_video(name, codec=codec)
    video = read(Path(name).rename("nameless"))
    np.testing.assert_allclose(video.values, FRAMES, atol=5)
    assert (video.kind, video.geometry.seconds) == ("video", pytest.approx(0.1))
    assert read("nameless", "image").size == (32, 16)


def test_a_deep_video_keeps_its_bits():
    write_video("a.mkv", NOISE, "ffv1", "gbrp16le")
    np.testing.assert_array_equal(read("a.mkv").values, NOISE, strict=True)


@pytest.mark.skipif(not hasattr(av.VideoStream, "set_display_rotation"), reason="an older PyAV")
def test_a_phones_video_is_upright():
    frames = np.zeros_like(FRAMES)
    frames[:, :8] = 255
    write_video("a.mp4", frames, turn=-90)  # clockwise, so that the top is on the right
    values = read("a.mp4").values
    assert values.shape == (4, 32, 16, 3) and values[:, :, :6].max() < 20 < values[:, :, 10:].min()


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})]
)
def test_a_video_that_breaks_off_is_refused(name, options):
    write_video(
        name, np.tile(NOISE.astype(np.uint8), (10, 1, 1, 1))[::-1].cumsum(0, "u1"), **options
    )
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size // 2])
    with pytest.raises(TaskError, match="incomplete|cut short"):
        read(name)


def test_a_playlist_is_not_followed():
    write_video("a.mp4")
    Path("b.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with pytest.raises(TaskError, match="cannot decode"):
        read("b.mp4")


def test_a_video_comes_back_as_one():
    write_video("a.mp4")
    grid = "--set", "encoding.n_levels=1", "--set", "encoding.base_resolution=5"
    assert fit("--steps", "150", *grid, data="a.mp4") == 0
    assert read_json("fit/resolved.json")["data"]["values"] == "levels"
    for name in ("b.gif", "b.tif"):
        assert main(["render", "fit", "--out", name]) == 0
    fitted = read("b.tif").values
    assert fitted[:3].mean(axis=(1, 2)).argmax(1).tolist() == [0, 1, 2]
    for video in map(read, ("fit/reconstruction.mp4", "b.gif")):
        assert np.abs(video.values - fitted.astype(int)).mean() < 3
        assert video.geometry.seconds == pytest.approx(0.1)
    assert main(["render", "fit", "--size", "9", "--out", "odd.mp4"]) == 0
    assert read("odd.mp4").size == (9, 4, 4)


def test_frames_are_written_whatever_the_tiles():
    write_raster(Path("a.gif"), FRAMES.shape, "uint8", np.split(FRAMES.reshape(-1, 3), [32, 1600]))
    np.testing.assert_array_equal(read("a.gif").values, FRAMES)


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_an_animation_is_a_video_unless_an_image_is_asked_for(name, monkeypatch):
    first, *others = map(Image.fromarray, FRAMES)
    first.save(name, save_all=True, append_images=others, duration=50, lossless=True)
    video = read(name)
    np.testing.assert_array_equal(video.values, FRAMES, strict=True)
    assert video.geometry.seconds == 0.05
    np.testing.assert_array_equal(read(name, "image").values, FRAMES[0])
    assert fit("--kind", "image", data=name) == fit("--resume", data=name) == 0
    monkeypatch.setattr(limits, "MAX_FRAME_PIXELS", 2047)
    with pytest.raises(TaskError, match="the limit is 2,047 pixels"):
        read(name)


@pytest.mark.parametrize("n_channels", [1, 3])
def test_a_deep_animation_keeps_its_bits(n_channels):
    values = NOISE[..., :n_channels].copy()
    Path("a.png").write_bytes(imagecodecs.apng_encode(values if n_channels > 1 else values[..., 0]))
    np.testing.assert_array_equal(read("a.png").values, values, strict=True)


def write_frames(numbers, frames=FRAMES):
    Path("frames").mkdir()
    for number, frame in zip(numbers, frames, strict=True):
        Image.fromarray(frame).save(f"frames/shot_{number}.png")


@pytest.mark.figures
def test_a_folder_goes_by_the_numbers_in_its_names():
    write_frames([8, 9, 10, 11])
    Image.fromarray(FRAMES[3]).convert("L").save("frames/shot_11.png")
    for name in ("Thumbs.db", "._shot_8.png", "notes.txt"):
        Path("frames", name).write_text("words")
    np.testing.assert_array_equal(read("frames").values, FRAMES)
    assert fit(data="frames") == 0
    np.testing.assert_equal(read("fit/reconstruction.tif").values.shape, FRAMES.shape)


def test_grey_slices_are_a_volume():
    write_frames(range(4), NOISE[..., 0])
    assert (read("frames").kind, read("frames", "video").kind) == ("volume", "video")
    np.testing.assert_array_equal(read("frames").values, NOISE[..., :1], strict=True)


def test_what_does_not_belong_among_frames_is_named():
    write_frames([1, 2, 3, 4, 5, 7], [FRAMES[0]] * 6)
    with pytest.warns(UserWarning, match="jump from shot_5.png to shot_7.png"):
        read("frames")
    Image.new("RGB", (3, 3)).save("frames/shot_6.png")
    with pytest.raises(TaskError, match="shot_6.png has 3x3 pixels"):
        read("frames")
    Path("frames/shot_6.png").rename("frames/shot_6_depth.png")
    with pytest.raises(TaskError, match="and shot_6_depth.png"):
        read("frames")
