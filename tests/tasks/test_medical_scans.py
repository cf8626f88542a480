"""NIfTI, DICOM, MetaImage, microscopes' TIFF and raw values, and their place in space."""

import gzip
import itertools
import sys
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
import tifffile
import torch

from commands import fit, workspace  # noqa: F401
from fusefield.cli import main
from fusefield.tasks import targets
from fusefield.tasks.data import Raster
from fusefield.tasks.errors import TaskError
from fusefield.tasks.new_target import new_target
from fusefield.tasks.readers import Options, limits, read_data

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SERIES = np.random.default_rng(0).integers(2000, size=(3, 4, 5, 6)).astype(np.int16)
VOLUME = SERIES[0]
AFFINE = np.array([[0, -2, 0, 10], [1.5, 0, 0, -20], [0, 0, 3, 30], [0, 0, 0, 1]])


def read(name, **options):
    return read_data(Path(name), None, Options(**options))


def render(*options):
    assert main(["render", "fit", "--device", "cpu", "--overwrite", *options]) == 0


def save_nifti(name, values=VOLUME, kind=nibabel.Nifti1Image):
    image = kind(values.T, AFFINE)
    nibabel.save(image, name)
    return image


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a.nii", nibabel.Nifti1Image),
        ("A.NII.GZ", nibabel.Nifti2Image),
        ("a.hdr", nibabel.Nifti1Pair),
        ("a.mgz", nibabel.MGHImage),
    ],
)
def test_nifti_and_its_kin(name, kind):
    save_nifti(name, kind=kind)
    scan = read(name)
    np.testing.assert_array_equal(scan.values, VOLUME[..., None])
    np.testing.assert_allclose(scan.geometry.affine, AFFINE, atol=1e-5)


@pytest.mark.parametrize(
    "values",
    [
        VOLUME[0],
        VOLUME,
        SERIES,
        np.float32([SERIES[:1], SERIES[1:2]]),
        np.stack([VOLUME] * 3, -1).astype("u1").view([(c, "u1") for c in "RGB"])[..., 0],
    ],
    ids=["slice", "volume", "series", "vectors", "colours"],
)
def test_nifti_comes_back_as_it_was(values):
    image = nibabel.Nifti1Image(values.T, AFFINE)
    image.set_sform(AFFINE, "mni")
    image.set_qform(AFFINE + np.eye(4, k=3), "scanner")
    image.header.set_xyzt_units("micron", "msec")
    image.header["pixdim"][4] = 2500
    nibabel.save(image, "a.nii.gz")
    assert fit(data="a.nii.gz") == 0
    back = nibabel.load("fit/reconstruction.nii.gz")
    assert (back.shape, back.get_data_dtype()) == (image.shape, image.get_data_dtype())
    for form in ("get_sform", "get_qform"):
        (found, code), (wanted, its_code) = (getattr(i, form)(coded=True) for i in (back, image))
        np.testing.assert_allclose(found, wanted, atol=1e-5)
        assert code == its_code
    assert back.header.get_xyzt_units()[0] == "micron"
    assert values.ndim != 4 or back.header.get_zooms()[3] == 2.5
    render("--out", "a.npy")
    fitted = read("fit/reconstruction.nii.gz").values
    np.testing.assert_array_equal(fitted.squeeze(), np.load("a.npy").squeeze())


def test_a_scaled_nifti_is_in_its_units():
    image = nibabel.Nifti1Image(VOLUME.T, AFFINE)
    image.header.set_slope_inter(0.5, -100)
    nibabel.save(image, "a.nii")
    np.testing.assert_array_equal(read("a.nii").values[..., 0], VOLUME * 0.5 - 100)


def test_a_crop_of_another_size_stays_in_its_place():
    save_nifti("a.nii", SERIES)
    assert fit(data="a.nii") == 0
    render("--crop", "2:6,1:3,:,:", "--size", "8", "--out", "b.nii")
    part = nibabel.load("b.nii")
    assert part.shape == (8, 4, 8, 3)
    corners = [[-0.5, -0.5, -0.5, 1], [7.5, 3.5, 7.5, 1]], [[1.5, 0.5, -0.5, 1], [5.5, 2.5, 3.5, 1]]
    np.testing.assert_allclose(corners[0] @ part.affine.T, corners[1] @ AFFINE.T, atol=1e-5)
    render("--crop", ":,2:3,:,1:2", "--size", "12", "--out", "b.png")
    assert read("b.png").size == (12, 8)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_a_nifti_that_breaks_off_or_declares_too_much(name):
    pack = gzip.compress if name.endswith("gz") else bytes
    image = save_nifti("whole.nii")
    Path(name).write_bytes(pack(Path("whole.nii").read_bytes()[:-9]))
    with pytest.raises(TaskError, match="cut short"):
        read(name)
    image.header.set_data_shape((30000, 30000, 30000))
    Path(name).write_bytes(pack(image.header.binaryblock + bytes(99)))
    with pytest.raises(TaskError, match="30000x30000x30000x1 values in only"):
        read(name)


def test_a_changed_bit_in_a_compressed_nifti_is_noticed():
    save_nifti("a.nii", np.tile(VOLUME, (9, 9, 9)))
    packed = bytearray(gzip.compress(Path("a.nii").read_bytes(), compresslevel=0))
    packed[1000] ^= 1
    Path("a.nii.gz").write_bytes(packed)
    with pytest.raises(TaskError, match="damaged"):
        read("a.nii.gz")


def write_dicom(folder="scan", depths=(0, 1, 2, 3), n_times=1, number=1):
    """Of a tilted gantry. Neither names nor instance numbers follow the depth."""
    Path(folder).mkdir(exist_ok=True, parents=True)
    series = pydicom.uid.generate_uid()
    for time, (z, depth) in itertools.product(range(n_times), enumerate(depths)):
        data = pydicom.Dataset()
        data.SOPClassUID, data.SeriesInstanceUID = pydicom.uid.CTImageStorage, series
        data.set_pixel_data(SERIES[time, z].astype(np.uint16), "MONOCHROME2", 16)
        data.SeriesNumber, data.InstanceNumber = number, 10 * time + 9 - z
        data.ImageOrientationPatient = [0, 1, 0, -1, 0, 0]
        data.ImagePositionPatient = [10 + 0.5 * depth, 20, 30 + 3 * depth]
        data.PixelSpacing, data.RescaleSlope, data.RescaleIntercept = [2, 1.5], 1, -1024
        data.save_as(Path(folder, f"{number}_{(3 * z) % 4}_{9 - time}"), enforce_file_format=True)


def test_a_dicom_series_goes_by_its_tags():
    write_dicom("scan/deeper")
    Path("scan/notes.txt").write_text("words")
    Path("scan/copy.dcm").write_bytes(Path("scan/deeper/1_0_9").read_bytes())
    np.testing.assert_array_equal(read("scan").values, VOLUME[..., None] - 1024, strict=True)
    assert fit(data="scan") == fit("--resume", data="scan") == 0
    right_front_up = [[0, 2, -0.5, -10], [-1.5, 0, 0, -20], [0, 0, 3, 30], [0, 0, 0, 1]]
    np.testing.assert_allclose(nibabel.load("fit/reconstruction.nii.gz").affine, right_front_up)
    assert read("scan/copy.dcm").kind == "image"


def test_repeated_dicom_slices_are_time_and_several_series_need_a_choice():
    write_dicom(n_times=3)
    write_dicom(number=7)
    with pytest.raises(TaskError, match=r"series 1 \(unnamed, 12 files\); 7 .*data.series=N"):
        read("scan")
    np.testing.assert_array_equal(read("scan", series=1).values[..., 0], SERIES - 1024)
    assert fit("--set", "data.series=7", data="scan") == 0
    Path("scan/1_3_8").unlink()
    with pytest.raises(TaskError, match="3 slices at the place of .* but 2"):
        read("scan", series=1)


def test_a_gap_a_broken_slice_or_a_great_size_in_dicom(monkeypatch):
    write_dicom("gap", depths=(0, 1, 3, 4))
    with pytest.raises(TaskError, match="unevenly spaced: 6.083 mm lie between 1_3_9 and 1_2_9"):
        read("gap")
    write_dicom()
    Path("scan/1_2_9").write_bytes(Path("scan/1_2_9").read_bytes()[:-10])
    with pytest.raises(TaskError, match="1_2_9: .*less than expected"):
        read("scan")
    monkeypatch.setattr(limits, "MAX_FRAME_PIXELS", 119)
    with pytest.raises(TaskError, match="the limit is 119 pixels"):
        read("scan")


def test_an_enhanced_dicom_file_has_tags_for_each_frame():
    def item(**tags):
        data = pydicom.Dataset()
        data.update(tags)
        return [data]

    (data,) = item(SOPClassUID=pydicom.uid.EnhancedMRImageStorage)
    data.set_pixel_data(VOLUME, "MONOCHROME2", 16)
    data.SharedFunctionalGroupsSequence = item(
        PlaneOrientationSequence=item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0]),
        PixelMeasuresSequence=item(PixelSpacing=[2, 1.5]),
    )
    data.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=item(ImagePositionPatient=[0, 0, -4 * z]),
            PixelValueTransformationSequence=item(RescaleSlope=z + 0.5, RescaleIntercept=0),
        )[0]
        for z in range(4)
    ]
    data.save_as("a", enforce_file_format=True)
    scan = read("a")
    np.testing.assert_array_equal(scan.values[::-1, ..., 0].T, VOLUME.T * (np.arange(4) + 0.5))
    assert scan.geometry.spacing == [1.5, 2, 4]


@pytest.mark.parametrize("name", ["a.mha", "a.mhd", "a.nrrd"])
def test_metaimage_lies_where_itk_sees_it(name, monkeypatch):
    image = SimpleITK.GetImageFromArray(VOLUME)
    image.SetSpacing((0.5, 2, 3))
    image.SetOrigin((7, 8, 9))
    image.SetDirection((0, 0, 1, 1, 0, 0, 0, 1, 0))
    SimpleITK.WriteImage(image, name, useCompression=name == "a.mha")
    np.testing.assert_array_equal(read(name).values[..., 0], VOLUME)
    assert fit(data=name) == 0
    back = SimpleITK.ReadImage("fit/reconstruction.nii.gz")
    for each in ("GetSize", "GetSpacing", "GetOrigin", "GetDirection"):
        np.testing.assert_allclose(getattr(back, each)(), getattr(image, each)(), atol=1e-5)
    values = Path("a.raw" if name == "a.mhd" else name)
    values.write_bytes(values.read_bytes()[:-20])
    with pytest.raises(TaskError, match="incomplete"):
        read(name)
    monkeypatch.setattr(limits, "MAX_FRAME_PIXELS", 119)
    with pytest.raises(TaskError, match="the limit is 119 pixels"):
        read(name)


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [("a.dcm", "pydicom", "dicom"), ("a.mha", "SimpleITK", "itk"), ("a.mp4", "av", "video")],
)
def test_a_missing_extra_is_one_line_with_the_command(name, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    Path(name).write_text("anything")
    with pytest.raises(TaskError, match=rf'^[^\n]*pip install "fusefield\[{extra}\]"[^\n]*$'):
        read(name)


@pytest.mark.parametrize("flavour", ["imagej", "ome"])
def test_a_microscopes_axes_and_spacing_come_back(flavour):
    stack = np.stack([SERIES, SERIES // 2], axis=2).astype(np.uint16)
    notes = {
        "imagej": {"spacing": 4, "unit": "um", "finterval": 30},
        "ome": {"PhysicalSizeX": 0.5, "PhysicalSizeY": 250, "PhysicalSizeYUnit": "nm"}
        | {"PhysicalSizeZ": 4, "TimeIncrement": 30},
    }
    metadata = {"axes": "TZCYX", **notes[flavour]}
    tifffile.imwrite("a.tif", stack, resolution=(2, 4), metadata=metadata, **{flavour: True})
    assert fit(data="a.tif") == 0
    with tifffile.TiffFile("fit/reconstruction.tif") as tiff:
        series = tiff.series[0]
        assert (series.kind, series.axes, series.shape) == (flavour, "TZCYX", stack.shape)
    back = read("fit/reconstruction.tif")
    assert back.geometry.spacing == [0.5, 0.25, 4]
    assert (back.geometry.unit, back.geometry.seconds) == ("micron", 30)
    render("--out", "a.npy")
    np.testing.assert_array_equal(back.values, np.load("a.npy"))


def test_raw_values_take_their_layout_from_options(capsys):
    Path("a.raw").write_bytes(b"head" + VOLUME.astype(">i2").tobytes())
    layout = ["--shape", "6x5x4", "--dtype", "int16", "--set", "data.byte_order=big"]
    assert fit(data="a.raw") == fit(*layout, data="a.raw") == 1
    messages = capsys.readouterr().err
    assert "--shape 256x256x128 --dtype" in messages and "data.offset=4" in messages
    assert fit(*layout, "--set", "data.offset=4", "--out", "raw", data="a.raw") == 0
    np.save("a.npy", VOLUME)
    assert fit("--kind", "volume", data="a.npy") == 0
    np.testing.assert_array_equal(*(np.load(f"{n}/reconstruction.npy") for n in ("raw", "fit")))


@pytest.mark.parametrize("has_holes", [False, True])
def test_four_axes_are_interpolated_alike_with_and_without_a_copy(has_holes, monkeypatch):
    values = SERIES[..., None].astype(np.float32)
    values[1, 2, 3:] = np.nan if has_holes else 0
    points = torch.rand(500, 4, generator=torch.Generator().manual_seed(0))

    def sampled():
        raster = Raster(values, ".npy")
        return new_target(raster, {"values": "range"}, torch.device("cpu")).sample(points)

    from_copy = sampled()
    monkeypatch.setattr(targets, "_MAX_CPU_COPY_BYTES", 0)
    torch.testing.assert_close(from_copy, sampled(), equal_nan=True)


@pytest.mark.figures
def test_a_series_is_drawn():
    save_nifti("a.nii", SERIES)
    assert fit(data="a.nii") == 0
    assert read("fit/comparison.png").values.std() > 10
