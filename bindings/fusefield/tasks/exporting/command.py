"""`fusefield export`, and the same for each run of a sweep."""

from __future__ import annotations

import json
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from fusefield.modules import Module
from fusefield.tasks import output_folder
from fusefield.tasks.errors import TaskError
from fusefield.tasks.exporting.fields import domain_of
from fusefield.tasks.exporting.files import export_dtype, load_model, write_export
from fusefield.tasks.exporting.onnx_files import check_exportable, write_onnx
from fusefield.tasks.exporting.quality import Likeness, judge_by_data
from fusefield.tasks.exporting.rounding import Weights
from fusefield.tasks.kinds import Reader
from fusefield.tasks.messages import tell
from fusefield.tasks.saved_runs import SavedRun
from fusefield.tasks.targets import psnr
from fusefield.tasks.writers import write_text, writing

SUFFIXES = (".safetensors", ".onnx")
SWEPT_DTYPES = ("float16", "int8")


def export(
    checkpoint: Path, out: Path, dtype: str, data: Path | None, read: Reader, device: torch.device
) -> str:
    """Returns what to tell of the file."""
    if out.suffix.lower() not in SUFFIXES:
        raise TaskError(f"cannot write {out}: its name must end in {' or '.join(SUFFIXES)}")
    if export_dtype(checkpoint):
        raise TaskError(f"{checkpoint} is an export already; name the run that it came from")
    is_onnx, saved = out.suffix.lower() == ".onnx", SavedRun.find(checkpoint)
    if data and not saved:
        raise TaskError(
            f"{checkpoint} was not written by fusefield fit or run, so it has no --data"
        )
    model = load_model(checkpoint, device)
    if is_onnx:
        check_exportable(model)
    weights, judge, likeness = Weights(model, grids_only=is_onnx), None, None
    try:
        judge = saved and judge_by_data(model, saved, data, read, device)
    except TaskError as error:
        if data:
            raise
        tell(f"the export is compared with the run alone ({error}); --data names moved data")
    if not judge:
        domain = (
            domain_of(checkpoint, model) if isinstance(model, Module) else saved and saved.domain
        )
        assert domain
        likeness = Likeness(model, domain, device)
        judge = likeness.judge(checkpoint)
    before = judge.score()
    rounded = weights.rounded(dtype, judge, before)
    if is_onnx:
        assert isinstance(model, Module)
        with writing(out) as draft:
            write_onnx(draft, model, domain_of(checkpoint, model), rounded.packed.get("params"))
    else:
        try:
            write_export(out, checkpoint, model, rounded.packed, dtype)
        except OSError as error:
            raise TaskError(f"cannot write {out}: {error.strerror}") from error

    n_bytes, n_before = (path.stat().st_size for path in (out, checkpoint))
    stored = dtype if rounded.packed else "float32"  # in ONNX, a network without a grid
    kept = f", with {100 * rounded.kept_share:.3g}% in float16" if rounded.kept_share else ""
    sizes = f"Wrote {out}: {n_bytes:,} bytes in {stored}{kept}; the checkpoint has {n_before:,}"
    with weights.replaced_by(rounded.packed):
        if likeness:
            return f"{sizes}\nPSNR {psnr(likeness.error()):.2f} dB against the checkpoint's values"
        left = f"PSNR {rounded.psnr:.2f} dB{judge.remark()}"
    return f"{sizes}\n{left}; the checkpoint has {before:.2f} dB{judge.remark()}"


def measured_exports(folder: Path) -> dict[str, float]:
    """What `measure_exports` found for that run, if it has run."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / output_folder.EXPORTS).read_bytes()))
    return {}


def measure_exports(
    folder: Path, run_psnr: float, read: Reader, device: torch.device
) -> dict[str, float]:
    """The bytes and the PSNR that a finished run's exports have. No export is kept."""
    if found := measured_exports(folder):
        return found
    checkpoint = folder / output_folder.CHECKPOINT
    try:
        model = load_model(checkpoint, device)
        judge = judge_by_data(model, SavedRun.read(checkpoint), None, read, device)
        weights = Weights(model)
        for dtype in SWEPT_DTYPES:
            rounded = weights.rounded(dtype, judge, run_psnr)
            with output_folder.explaining_errors(folder), tempfile.TemporaryDirectory() as scratch:
                path = Path(scratch, "export")
                write_export(path, checkpoint, model, rounded.packed, dtype)
                found |= {f"{dtype}_bytes": path.stat().st_size, f"{dtype}_psnr": rounded.psnr}
    except TaskError as error:  # the sweep's other runs are worth more than these figures
        warnings.warn(f"the exports of {folder} are not measured: {error}", stacklevel=1)
        return {}
    write_text(folder / output_folder.EXPORTS, json.dumps(found, indent=2) + "\n")
    return found
