"""Captures as people save them give the views of a clean one, or a message that says why not."""

import json
import math
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps
from torch.testing import assert_close

from capture_cases import ANGLE, FOCAL_LENGTH, write_capture, write_transforms
from commands import workspace  # noqa: F401
from fusefield.captures import TaskError, read_capture
from fusefield.radiance.views import over, to_linear


@pytest.fixture
def keys():
    return write_capture()


def seen(path="ball", **options):
    views = read_capture(path, **options).training
    return [(*views.cameras.rays_of_view(i), views.picture(i)) for i in range(len(views))]


def each_frame(keys, **changes):
    frames = [
        frame | {key: value(frame) if callable(value) else value for key, value in changes.items()}
        for frame in keys["frames"]
    ]
    return keys | {"frames": frames}


def renamed(change):
    return lambda keys: each_frame(keys, file_path=lambda frame: change(frame["file_path"]))


F = 8 * FOCAL_LENGTH
SAME = {
    "backslashes": renamed(lambda name: ".\\" + name.replace("/", "\\")),
    "no suffix": renamed(lambda name: "./" + name[:-4]),
    "another case": renamed(str.upper),
    "another machine": renamed(lambda name: "D:\\Users\\Zoë\\ball\\" + name),
    "another folder": renamed(lambda name: "./data/nerf/ball/" + name),
    "absolute": renamed(lambda name: str(Path("ball", name).resolve())),
    "focal lengths": lambda k: k | dict(camera_angle_x=1, fl_x=F, fl_y=F, cx=4, cy=4, w=8.0, h=8.0),
    "before shrinking": lambda k: k | dict(fl_x=4 * F, cx=16, cy=16, w=32, h=32, k1=0, k2=None),
    "vertical angle": lambda k: {"camera_angle_y": ANGLE, "frames": k["frames"]},
    "a lens in each frame": lambda k: each_frame(k | {"fl_x": 99}, camera_angle_x=ANGLE),
    "nerfstudio": lambda k: k | {"camera_model": "OPENCV", "applied_transform": []},
    "three rows": lambda k: each_frame(k, transform_matrix=lambda f: f["transform_matrix"][:3]),
    "a scaled camera": lambda k: each_frame(
        k, transform_matrix=lambda f: (f["transform_matrix"] @ np.diag([2, 2, 3, 1])).tolist()
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_other_ways_to_write_the_same(keys, name):
    expected = seen()
    write_transforms(SAME[name](keys))
    assert_close(seen(), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_editors_and_accents(keys, encoding):
    expected = seen()
    Path("ball/images").rename("ball/" + unicodedata.normalize("NFD", "vués"))
    text = json.dumps(renamed(lambda name: "vués" + name[6:])(keys), indent=1, ensure_ascii=False)
    Path("ball/transforms.json").write_text(f"// mine\n{text[:-1]},}}", encoding, newline="\r\n")
    assert_close(seen("ball/transforms.json"), expected)


def write_exr(path, rgba):
    import OpenEXR

    linear = to_linear(torch.tensor(rgba[..., :3] / 255)).numpy()
    pixels = (np.dstack([linear, linear[..., :1] * 0 + 1]) * rgba[..., 3:] / 255).astype("float16")
    OpenEXR.File({"type": OpenEXR.scanlineimage}, {"RGBA": pixels}).write(str(path))


def write_turned(path, rgba):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(rgba).save(path, "png", exif=exif)


def write_premultiplied(path, rgba):
    rgba = np.dstack([rgba[..., :3] * (rgba[..., 3:] / 255), rgba[..., 3:]])
    tifffile.imwrite(path, (rgba * 257).round().astype("uint16"), extrasamples=["assocalpha"])


@pytest.mark.parametrize("n_changed", [3, 9])
@pytest.mark.parametrize(
    ("write", "dtype"),
    [
        (write_turned, torch.uint8),
        (write_premultiplied, torch.int16),
        (write_exr, torch.float16),
        (
            lambda path, rgba: tifffile.imwrite(path, np.float32(rgba / 255), photometric="rgb"),
            torch.float32,
        ),
    ],
)
def test_formats_give_the_same_colours_and_keep_their_type(keys, write, dtype, n_changed):
    paths = [Path("ball", frame["file_path"]) for frame in keys["frames"]]
    pictures = [np.array(Image.open(path)) // np.uint8([1, 1, 1, 3]) for path in paths]
    for path, picture in zip(paths, pictures, strict=True):
        Image.fromarray(picture).save(path)
    expected = [over(view[2], 0.5) for view in seen()]
    for path, picture in zip(paths[:n_changed], pictures, strict=False):
        write(path, picture)
    assert_close([over(view[2], 0.5) for view in seen()], expected, rtol=0, atol=1e-3)
    assert n_changed < 9 or read_capture("ball").training.pixels.dtype == dtype


def test_each_frame_has_its_own_size_and_channels(keys):
    Image.new("L", (6, 3), 51).save("ball/images/2.png")
    keys["frames"][2] |= {"fl_x": 2, "camera_model": "OPENCV_FISHEYE"}
    write_transforms(keys)
    first, (_, directions, picture) = seen()[:2]
    assert first[2].shape == (8, 8, 4)
    assert_close(picture, torch.tensor([0.2, 0.2, 0.2, 1]).expand(3, 6, 4))
    assert float(directions[1, 0] @ directions[1, 5]) == pytest.approx(math.cos(2.5), abs=1e-5)


def test_shrinking_averages_what_is_seen(keys):
    (_, directions, large), (_, fewer, small) = seen()[0], seen(max_side=4)[0]
    means = over(large, 0).view(4, 2, 4, 2, 3).mean((1, 3))
    assert_close(over(small, 0), means, rtol=0, atol=1 / 255)
    assert_close(fewer, directions.view(4, 2, 4, 2, 3).mean((1, 3)), rtol=0, atol=3e-3)


def test_both_kinds_of_mask(keys):
    left = np.arange(16)[None].repeat(16, 0) < 4
    Image.fromarray(np.uint8(~left)).save("ball/keep.png")
    Image.fromarray(left.T).save("ball/images/dynamic_mask_1.png")
    write_transforms(each_frame(keys, mask_path="keep.png"))
    hidden = [view[2][..., 0].isnan() for view in seen()]
    assert hidden[1][:, :2].all() and hidden[1].sum() == 16
    assert hidden[0][:2].all() and hidden[0].sum() == 28


def names_of(capture):
    return [
        [int(Path(n).stem) for n in views.names] for views in (capture.training, capture.scored)
    ]


def test_which_views_are_held_out(keys):
    assert names_of(read_capture("ball")) == [[1, 2, 3, 4, 5, 6, 7], [0, 8]]
    assert names_of(read_capture("ball", None, 0, 3)) == [list(range(9)), [0, 3, 6]]
    write_transforms(keys | {"val_filenames": ["./images/3.png"]})
    assert names_of(read_capture("ball")) == [[0, 1, 2, 4, 5, 6, 7, 8], [3]]
    write_transforms(keys | {"frames": keys["frames"][:3]}, name="transforms_train.json")
    write_transforms(keys | {"frames": keys["frames"][5:]}, name="transforms_test.json")
    for path in ("ball", "ball/transforms_train.json"):
        assert names_of(read_capture(path, scored_views=2)) == [[0, 1, 2], [5, 7]]


def test_a_frame_without_a_picture_is_named_and_takes_no_other(keys):
    Path("ball/images/4.png").rename("ball/4.png")
    with pytest.warns(UserWarning, match="skipped 1 frame .* images/4.png"):
        assert names_of(read_capture("ball")) == [[1, 2, 3, 5, 6, 7, 8], [0]]


def test_where_the_scene_lies():
    centre = (4e5, -5.5e6, 30)
    keys = write_capture(centre=centre, distance=40)
    scene = read_capture("ball").scene
    assert scene["centre"] == pytest.approx(centre, abs=0.2, rel=0)
    assert (scene["side"], scene["aabb_scale"]) == (pytest.approx(30.6, abs=0.2), 1)
    write_transforms(keys | {"scale": 0.1, "offset": [0.5, 1.5, -0.5], "aabb_scale": 3})
    assert list(read_capture("ball").scene.values()) == [[0, -10, 10], 10, 4, False]


@pytest.mark.parametrize(
    ("around", "aabb_scale", "backdrop"), [("sky", 1, [0.7] * 3), ("valley", 16, False)]
)
def test_what_lies_around_it(around, aabb_scale, backdrop):
    write_capture(around=around)
    scene = read_capture("ball").scene
    assert (scene["aabb_scale"], scene["backdrop"]) == (
        aabb_scale,
        pytest.approx(backdrop, abs=0.05),
    )


def test_a_black_frame_is_no_backdrop():
    for frame in write_capture(side=32, around="valley")["frames"]:
        path = Path("ball", frame["file_path"])
        ImageOps.expand(ImageOps.crop(Image.open(path).convert("RGB"), 1), 1).save(path)
    assert read_capture("ball").scene["aabb_scale"] == 16


@pytest.mark.parametrize("depth", [1, 3, 12])
def test_cameras_that_all_face_a_wall(keys, depth):
    noise = np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8)
    wall = Image.fromarray(noise).resize((400, 400), Image.Resampling.BICUBIC)  # 200 to a picture
    for i, frame in enumerate(keys["frames"]):
        x, y = 0.15 * (i % 3 - 1), 0.15 * (i // 3 - 1)
        frame["transform_matrix"] = [[1, 0, 0, x], [0, 1, 0, y], [0, 0, 1, 0]]
        left, top = (100 + 200 * FOCAL_LENGTH * shift / depth for shift in (x, -y))
        wall.resize((64, 64), box=(left, top, left + 200, top + 200)).save(f"ball/images/{i}.png")
    write_transforms(keys)
    assert read_capture("ball", held_out=0).scene["centre"] == pytest.approx(
        [0, 0, -depth], rel=0.3
    )


def test_further_keys_of_lenses_and_scenes(keys):
    lens = {"fl_x": 10, "fl_y": 14, "distortion_params": [0.125, 0, 0, 0, 0, 0.0625]}
    write_transforms(each_frame(keys | lens | {"aabb": [[0, 0, 0], [2, 4, 2]]}, fl_x=11))
    capture = read_capture("ball", max_side=8)
    assert capture.training.cameras.intrinsics[0].tolist() == [11, 14, 4, 4]
    assert capture.training.cameras.distortions[0].tolist() == lens["distortion_params"]
    assert (capture.scene["centre"], capture.scene["side"]) == ([1, 2, 1], 4)


def test_test_frames_without_pictures_are_passed_over(keys):
    write_transforms(keys, name="transforms_train.json")
    write_transforms(each_frame(keys, file_path="gone.png"), name="transforms_test.json")
    with pytest.warns(UserWarning, match="skipped 9 frames of ball.transforms_test.json"):
        assert names_of(read_capture("ball"))[1] == [0, 8]


def with_pose(change):
    return lambda k: each_frame(
        k, transform_matrix=lambda f: change(np.array(f["transform_matrix"])).tolist()
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_pose(lambda m: m * np.nan), r"frame 1 \(images/1.png\).* its pose is not finite"),
        (with_pose(np.transpose), "transposed"),
        (with_pose(np.ravel), "3 or 4 rows"),
        (with_pose(lambda m: m * [0, 1, 1, 1]), "not a rotation"),
        (with_pose(lambda m: m * [1, 1, 1, 0]), "in one place"),
        (lambda k: k | {"camera_model": "EQUIRECTANGULAR"}, "lens model is unknown.*EQUIRECT"),
        (lambda k: k | {"k5": 0.1}, "lens model is unknown: k5"),
        (lambda k: k | {"camera_angle_x": 45}, "an angle in radians"),
        (lambda k: k | {"fl_x": "wide"}, "fl_x is 'wide'"),
        (lambda k: k | {"w": 1920, "h": 1080}, "is 8x8, but its lens is for 1920x1080"),
        (lambda k: k | {"aabb_scale": 1000}, "aabb_scale from 1 to 128"),
        (lambda k: k | {"offset": [0, 1]}, "offset must be a list of 3"),
        (lambda k: {"frames": k["frames"]}, "it has no lens"),
        (lambda k: k | {"frames": k["frames"][:1]}, "has 1 view with a picture"),
        (lambda k: k["frames"], 'it needs "frames"'),
        (lambda k: each_frame(k, mask_path="absent.png"), "its mask absent.png is missing"),
        (lambda k: each_frame(k, mask_path=lambda f: f"masks/{f['file_path']}"), "mask .* missing"),
        (lambda k: k | {"k1": -5e4}, "its lens gives no pixel a ray"),
        (lambda k: k | {"aabb": [1, 2]}, "aabb is .* must be"),
        (lambda k: each_frame(k, file_path="a\0b"), "none of the pictures"),
        (lambda k: each_frame(k, file_path=None), "none of the pictures.*frame 0"),
    ],
)
@pytest.mark.filterwarnings("ignore:skipped")
def test_what_cannot_be_used_is_named(keys, change, cause):
    write_transforms(change(keys))
    with pytest.raises(TaskError, match=cause):
        read_capture("ball")


def test_missing_and_damaged_files(keys):
    Path("ball/images/3.png").write_bytes(Path("ball/images/3.png").read_bytes()[:60])
    with pytest.raises(TaskError, match="cannot read ball.images.3.png"):
        read_capture("ball")
    Path("ball/transforms.json").write_text('{"frames": [')
    with pytest.raises(TaskError, match="it is not JSON"):
        read_capture("ball")
    with pytest.raises(TaskError, match="a folder with neither"):
        read_capture("ball/images")
    shutil.rmtree("ball")
    with pytest.raises(TaskError, match="No such file"):
        read_capture("ball")
