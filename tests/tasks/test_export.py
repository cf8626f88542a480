"""`fusefield export`, and all that loads what it writes."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fusefield
from commands import (  # noqa: F401
    SMALL_CONFIG,
    fit,
    read_metrics,
    run,
    table_of,
    workspace,
    write_experiment,
)
from fusefield.cli import main
from fusefield.exports import load_field
from fusefield.tasks.exporting import rounding
from fusefield.tasks.exporting.packing import pack, unpack
from fusefield.training import checkpoint_file
from releases import needs_pytorch

STORED = Path(__file__).parents[1] / "checkpoints"
CENTRES = torch.cartesian_prod(torch.arange(24.0), torch.arange(32.0)).flip(1) + 0.5


def export(*options, out="a.safetensors", run="fit"):
    return main(["export", str(run), "--out", out, "--device", "cpu", "--overwrite", *options])


def printed(capsys):
    """The bytes and the PSNR."""
    found = re.search(r": ([\d,]+) bytes.*\nPSNR ([\d.]+) dB", capsys.readouterr().out)
    return int(found[1].replace(",", "")), float(found[2])


def psnr_of(values):
    errors = np.asarray(values).reshape(24, 32, 3) - np.asarray(Image.open("photo.png"))
    return -10 * np.log10(np.mean((errors / 255) ** 2))


@pytest.mark.parametrize("length", [1, 32, 1000])
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_packing_is_within_half_a_step_of_each_block(length, share):
    torch.manual_seed(0)
    n_blocks = -(-length // 32)
    blocks = torch.randn(n_blocks, 32) * 10 ** (3 * torch.rand(n_blocks, 1) - 2)
    blocks[1:2] = blocks.view(-1)[length:] = 0
    is_kept = torch.rand(n_blocks) < share
    back = unpack(pack(blocks.flatten()[:length], "int8", is_kept)).view(-1, 32)
    assert ((back - blocks).abs() <= 0.501 * blocks.abs().amax(1, keepdim=True) / 127).all()
    assert torch.equal(back[is_kept], blocks[is_kept].half().float())


def test_what_is_printed_is_what_the_file_gives(capsys):
    averaged = 'optimizer={"otype": "EMA", "nested": {"otype": "Adam", "learning_rate": 0.03}}'
    assert fit("--steps", "100", "--set", averaged) == 0
    sizes = {}
    for dtype in ("float32", "float16", "int8"):
        capsys.readouterr()
        assert export("--dtype", dtype) == 0
        sizes[dtype], psnr = printed(capsys)
        assert sizes[dtype] == Path("a.safetensors").stat().st_size
        field = load_field("a.safetensors", "cpu")
        assert psnr_of(field(CENTRES)) == pytest.approx(psnr, abs=0.006)
        assert psnr == pytest.approx(read_metrics()["psnr"], abs=0.006 if dtype == "float32" else 1)
        assert main(["render", "a.safetensors", "--overwrite", "--device", "cpu"]) == 0
        rendered = np.asarray(Image.open("render.png")).reshape(-1, 3)
        np.testing.assert_allclose(rendered, field(CENTRES), atol=0.501)
        assert main(["info", "a.safetensors"]) == 0
        assert f"bytes of weights in {dtype}, after 100 steps" in capsys.readouterr().out
    n_params = read_metrics()["parameters"]
    assert sizes["float32"] - sizes["float16"] == pytest.approx(2 * n_params, abs=16)
    assert Path.cwd().name.encode() not in Path("a.safetensors").read_bytes()


def test_int8_costs_a_close_fit_at_most_a_decibel(capsys, monkeypatch):
    y, x = np.mgrid[:16, :16]
    np.save("a.npy", np.float32(x + y))
    assert fit("--steps", "1500", "--set", "optimizer.learning_rate=0.01", data="a.npy") == 0
    capsys.readouterr()
    assert export("--dtype", "int8") == 0
    assert printed(capsys)[1] >= read_metrics()["psnr"] - 1
    monkeypatch.setattr(rounding, "_KEPT_SHARES", (0,))
    monkeypatch.setattr(rounding, "_AIM_DB", 99)
    assert export("--dtype", "int8") == 0
    assert printed(capsys)[1] < read_metrics()["psnr"] - 1, "this fit needs no help"


def test_without_its_data_an_export_is_compared_with_the_run(capsys):
    assert fit() == 0
    Path("photo.png").rename("moved.png")
    assert export("--dtype", "int8") == 0
    assert "dB against the checkpoint's values" in capsys.readouterr().out
    assert export("--data", "moved.png") == 0
    assert printed(capsys)[1] == pytest.approx(read_metrics()["psnr"], abs=0.05)
    Image.new("RGB", (32, 24)).save("other.png")
    assert export("--data", "other.png") == 1
    assert "does not hold the data" in capsys.readouterr().err


def test_samples_keep_their_coordinates_and_a_logarithmic_scale():
    times = 1.7e9 + np.arange(64) / 8
    np.savez("a.npz", inputs=times, targets=np.exp(np.arange(64) / 8))
    assert fit("--set", "data.values=log", data="a.npz") == export("--dtype", "float32") == 0
    values = load_field("a.safetensors", "cpu")(torch.from_numpy(times[:, None]))
    np.testing.assert_allclose(values, np.load("fit/predictions.npz")["predictions"], rtol=1e-6)


def test_a_programs_own_checkpoint():
    model = fusefield.NetworkWithInputEncoding(
        3, 2, SMALL_CONFIG["encoding"], SMALL_CONFIG["network"]
    ).cpu()
    fusefield.Trainer(model, {"otype": "L2"}, {"otype": "Adam"}).save("own.safetensors")
    assert export("--dtype", "float32", run="own.safetensors") == 0
    points = torch.rand(9, 3)
    torch.testing.assert_close(load_field("a.safetensors", "cpu")(points), model(points).detach())
    model.params.data[0] = 1e6
    fusefield.Trainer(model, {"otype": "L2"}, {"otype": "Adam"}).save("own.safetensors")
    assert export(run="own.safetensors", out="b.safetensors") == 1
    assert not Path("b.safetensors").exists()


def test_a_radiance_field_renders_from_its_export(capsys):
    shutil.copytree(STORED / "radiance_run", "fit")
    assert export("--dtype", "int8") == 0
    for source, folder in (("fit", "before"), ("a.safetensors", "after")):
        assert main(["render", source, "--orbit", "1", "--out", folder, "--device", "cpu"]) == 0
    before, after = (np.int16(Image.open(f"{n}/0000_colour.png")) for n in ("before", "after"))
    assert before.std() > 10 and np.abs(before - after).mean() < 1
    assert main(["info", "a.safetensors"]) == 0
    assert export(out="a.onnx") == 1
    assert "export a radiance field as .safetensors" in capsys.readouterr().err


def test_stored_exports_and_runs_load_for_good():
    assert export("--dtype", "int8", run=STORED / "first_release" / "run") == 0
    points = torch.rand(99, 2, generator=torch.Generator().manual_seed(0)) * 8
    wanted = load_field(STORED / "first_release" / "run", "cpu")(points)
    for path in ("a.safetensors", STORED / "format_3.safetensors"):
        torch.testing.assert_close(load_field(path, "cpu")(points), wanted, atol=1, rtol=0)


def test_what_cannot_work_names_the_cause(capsys):
    assert fit() == export() == 0
    for arguments, message in [
        (["fit", "--out", "a.safetensors"], "a.safetensors exists"),
        (["fit", "--out", "fit/checkpoint.safetensors", "--overwrite"], "would be overwritten"),
        (["fit", "--out", "a.pt"], "must end in .safetensors or .onnx"),
        (["fit", "--out", "absent/a.safetensors"], "cannot write absent"),
        (["a.safetensors", "--out", "b.safetensors"], "is an export already"),
        (["absent", "--out", "b.safetensors"], "cannot read absent"),
    ]:
        assert main(["export", *arguments]) == 1
        assert message in capsys.readouterr().err
    with pytest.raises(fusefield.CheckpointError, match="it is an export.*load_field"):
        fusefield.Trainer.load("a.safetensors")
    whole = Path("a.safetensors").read_bytes()
    Path("b.safetensors").write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(fusefield.CheckpointError, match="fails its checksum"):
        load_field("b.safetensors")
    with checkpoint_file.reading("a.safetensors") as file:
        description = file.description
    checkpoint_file.write("b.safetensors", description, {"params/values": torch.ones(3).half()}, 3)
    with pytest.raises(fusefield.CheckpointError, match="but its configuration needs"):
        load_field("b.safetensors")


@needs_pytorch("2.6", "ONNX from an exported program")
def test_onnx_holds_packed_grids_and_gives_the_printed_quality(capsys, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    grid = ["--set", "encoding.n_levels=1", "--set", "encoding.base_resolution=256"]
    assert fit("--steps", "50", *grid, "--set", "encoding.log2_hashmap_size=16") == 0
    monkeypatch.setattr(rounding, "_KEPT_SHARES", (0.01,))
    assert export("--dtype", "int8", out="a.onnx") == 0
    n_bytes, psnr = printed(capsys)
    assert n_bytes < 1.5 * read_metrics()["parameters"]
    (values,) = onnxruntime.InferenceSession("a.onnx").run(["values"], {"points": CENTRES.numpy()})
    assert psnr_of(values) == pytest.approx(psnr, abs=0.006)
    assert b"site-packages" not in Path("a.onnx").read_bytes()


def test_a_sweep_lists_what_export_would_give(capsys):
    write_experiment(sweep={"encoding.log2_hashmap_size": [6, 8]})
    assert run() == 0
    table = table_of("runs/e")
    for row in table:
        for dtype in ("float16", "int8"):
            capsys.readouterr()
            assert export("--dtype", dtype, run=Path("runs/e", row["folder"])) == 0
            listed = int(row[f"{dtype}_bytes"]), round(float(row[f"{dtype}_psnr"]), 2)
            assert printed(capsys) == listed
    Path("runs/e", table[0]["folder"], "exports.json").unlink()
    assert run("--resume") == 0
    assert table_of("runs/e") == table
