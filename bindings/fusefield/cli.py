"""The `fusefield` command."""

import signal
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from fusefield.config.files import load_config
from fusefield.errors import CheckpointError, ConfigError, KernelError
from fusefield.tasks import describing, output_folder, rendering, run
from fusefield.tasks.capture_rendering import choose_cameras, render_views
from fusefield.tasks.captures.orbit import Orbit
from fusefield.tasks.console import ending_with_the_reader, outliving_the_console
from fusefield.tasks.devices import choose_device
from fusefield.tasks.errors import TaskError, counted
from fusefield.tasks.experiment import PHOTOGRAPH, caching_reader
from fusefield.tasks.exporting.command import export
from fusefield.tasks.kinds import MODEL_SECTIONS, kind_to_read
from fusefield.tasks.mesh_rendering import write_density_surface, write_isosurface
from fusefield.tasks.messages import print_result, tell
from fusefield.tasks.options import build_parser
from fusefield.tasks.plans import Metrics, plan_alone
from fusefield.tasks.readers.formats import MESH_SUFFIXES
from fusefield.tasks.saved_runs import SavedRun, checkpoint_at
from fusefield.tasks.sweep import run_sweep
from fusefield.tasks.team import Team, joining
from fusefield.tasks.variants import Assignment, Config, Variant, load_variants, locate

EXIT_FAILED = 1
EXIT_SIGNALLED = 128  # plus the signal's number, as shells report it
_CELLS_OF_A_LOST_PART = 3


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A failure with a known cause is one line."""
    arguments = build_parser().parse_args(argv)
    writes_files = arguments.command in ("fit", "run", "render", "export")
    with outliving_the_console() if writes_files else ending_with_the_reader():
        return _exit_status_of(arguments)
    return EXIT_FAILED  # the reader has gone


def _exit_status_of(arguments: Namespace) -> int:
    commands: dict[str, Callable[[Namespace], int]] = {
        "fit": _fit,
        "run": _run,
        "render": _render,
        "export": _export,
        "info": _info,
        "doctor": _doctor,
    }
    told = set[str]()

    def warn_once(message: object, *_: object, **__: object) -> None:
        if str(message) not in told:  # every run of a sweep would repeat it
            told.add(str(message))
            tell(f"warning: {message}")

    try:
        with warnings.catch_warnings():
            warnings.showwarning = warn_once
            return commands[arguments.command](arguments)
    except KeyboardInterrupt:
        tell("interrupted")
        return EXIT_SIGNALLED + signal.SIGINT
    except (CheckpointError, ConfigError, KernelError, TaskError) as error:
        tell(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        tell("error: out of memory; try a smaller --batch, model or image")
    return EXIT_FAILED


def _fit(arguments: Namespace) -> int:
    base: Config = {}
    if arguments.config:
        base = load_config(arguments.config)
        if kind_to_read(arguments.data or PHOTOGRAPH, arguments.kind) != "capture":
            # Its absent sections have the library's defaults, not the command's.
            base = {name: {} for name in MODEL_SECTIONS} | base
        for key in ("data", "sweep"):
            if base.pop(key, None) is not None:
                tell(f"warning: config.{key} has no effect here; it is for fusefield run")
    path = arguments.data and str(arguments.data)
    keys = ("kind", "held_out", "inputs", "targets", "shape", "dtype")
    data = {"path": path, **{key: getattr(arguments, key) for key in keys}}
    given = [(f"data.{key}", value) for key, value in data.items() if value is not None]
    variant = Variant(base, given + _overrides(arguments), arguments.config)
    with joining(arguments.device) as team:
        folder = arguments.out or Path("fit")
        return _run_one(variant, folder, _if_exists(arguments, "set aside"), team)


def _run(arguments: Namespace) -> int:
    path = locate(arguments.experiment)
    variants = load_variants(path, _overrides(arguments))
    folder, if_exists = arguments.out or Path("runs", path.stem), _if_exists(arguments, "refuse")
    with joining(arguments.device) as team:
        if not variants[0].labels:
            return _run_one(variants[0], folder, if_exists, team)
        outcome = run_sweep(variants, folder, if_exists, caching_reader(), team)
    if team.leads:
        table, plot = folder / output_folder.SWEEP_TABLE, folder / output_folder.SWEEP_PLOT
        print_result(f"{outcome.table}\nWrote {table}, {plot} and a folder for each run")
    if {"interrupted", "not run"} & set(outcome.statuses):
        return _interrupted(outcome.signal_number, team)
    if "finished" not in outcome.statuses:
        raise TaskError("every run diverged; try a lower optimizer.learning_rate")
    return 0


def _run_one(variant: Variant, folder: Path, if_exists: output_folder.IfExists, team: Team) -> int:
    read = caching_reader()
    plan = plan_alone(variant, folder, if_exists, read, team)
    result, signal_number = run.run_alone(plan, read, team)
    metrics = result.metrics
    if metrics["status"] == "diverged":
        raise TaskError(f"the fit diverged: {result.divergence}")
    if team.leads:
        print(
            "PSNR {psnr:.2f} dB after {steps} steps of {batch} samples in {seconds:.2f} s"
            " (device {device}, backend {backend})".format_map(metrics)
        )
        if metrics.get("held_out_samples"):
            print(
                "That is on {held_out_samples:,} held-out samples, with an RMSE of {rmse:.4g};"
                " the others have {training_psnr:.2f} dB and {training_rmse:.4g}".format_map(
                    metrics
                )
            )
        if views := metrics.get("views"):
            which = "training" if plan.experiment.reading.get("held_out") == 0 else "held-out"
            scored = counted(len(views), f"{which} view")
            print(f"That is on {scored}, with an SSIM of {metrics['ssim']:.3f}")
        if "max_distance" in metrics:
            print(_about_the_mesh(metrics))
            if metrics["max_distance"] * metrics["resolution"] > _CELLS_OF_A_LOST_PART:
                print("For finer parts and gaps, raise --steps and --set data.resolution=N")
        elif "triangles" in metrics:
            print("The field has no surface yet, so its mesh is empty")
        names = sorted(path.name for path in output_folder.results_in(folder))
        print_result(f"Wrote {folder}: {', '.join(names)}")
    return _interrupted(signal_number, team) if metrics["status"] == "interrupted" else 0


def _about_the_mesh(metrics: Metrics) -> str:
    state = "closed" if metrics["closed"] else "open"
    overlap = "" if metrics["iou"] is None else f"; intersection over union {metrics['iou']:.4f}"
    return (
        f"The mesh of {metrics['resolution']} cells a side has"
        f" {counted(metrics['triangles'], 'triangle')} in {counted(metrics['pieces'], 'piece')},"
        f" and is {state}"
        f"\nIt is off the input by {metrics['mean_distance']:.3%} of its size on average, and by"
        f" {metrics['max_distance']:.2%} at most{overlap}"
    )


def _render(arguments: Namespace) -> int:
    if arguments.points and (arguments.size or arguments.crop):
        raise TaskError("--points leaves no room for --size or --crop")
    checkpoint = checkpoint_at(arguments.checkpoint)
    saved = SavedRun.find(checkpoint)
    if saved and isinstance(saved.domain, Orbit):
        return _render_radiance(arguments, checkpoint, saved, saved.domain)
    if arguments.cameras or arguments.orbit:
        raise TaskError(f"--cameras and --orbit need a radiance field, which {checkpoint} is not")
    field = rendering.SavedField(checkpoint, choose_device(arguments.device))
    out = arguments.out or Path(f"render{'.npy' if arguments.points else field.domain.suffix}")
    rendering.check_free(out, arguments.overwrite, [checkpoint, *filter(None, [arguments.points])])
    if _wants_mesh(arguments, out):
        written = write_isosurface(field, out, arguments.size, arguments.crop, arguments.level)
    elif arguments.points:
        written = field.evaluate(out, arguments.points)
    else:
        written = field.render(out, arguments.size, arguments.crop)
    print(f"Wrote {out}: {written}")
    return 0


def _render_radiance(arguments: Namespace, checkpoint: Path, saved: SavedRun, orbit: Orbit) -> int:
    out, device = arguments.out or Path("render"), choose_device(arguments.device)
    if _wants_mesh(arguments, out):
        rendering.check_free(out, arguments.overwrite, [checkpoint])
        choices = arguments.size, arguments.crop, arguments.level
        written = write_density_surface(checkpoint, orbit, device, out, *choices)
    elif arguments.points or arguments.crop:
        raise TaskError("a radiance field takes --cameras or --orbit, not --points or --crop")
    else:
        cameras = choose_cameras(orbit, arguments.cameras, arguments.orbit, arguments.size)
        written = render_views(checkpoint, saved, cameras, device, out, arguments.overwrite)
    print(f"Wrote {out}: {written}")
    return 0


def _wants_mesh(arguments: Namespace, out: Path) -> bool:
    is_mesh = out.suffix.lower() in MESH_SUFFIXES
    if is_mesh and (arguments.cameras or arguments.orbit or arguments.points):
        raise TaskError(f"{out} is a mesh, which takes no --cameras, --orbit or --points")
    if arguments.level is not None and not is_mesh:
        raise TaskError("--level is for a mesh, as in --out mesh.ply")
    return is_mesh


def _export(arguments: Namespace) -> int:
    checkpoint, out, data = checkpoint_at(arguments.run), arguments.out, arguments.data
    rendering.check_free(out, arguments.overwrite, [checkpoint])
    device = choose_device(arguments.device)
    print_result(export(checkpoint, out, arguments.dtype, data, caching_reader(), device))
    return 0


def _info(arguments: Namespace) -> int:
    print_result(
        describing.describe(
            arguments.file, arguments.overrides, arguments.inputs, arguments.outputs
        )
    )
    return 0


def _doctor(arguments: Namespace) -> int:
    from fusefield.tasks import doctor, speed_report

    status = doctor.main()
    if arguments.benchmark and not status:
        print()
        for line in speed_report.report():
            print(line, flush=True)
    return status


def _overrides(arguments: Namespace) -> list[Assignment]:
    schedule = {"schedule.steps": arguments.steps, "schedule.batch": arguments.batch}
    return [*arguments.overrides, *((key, value) for key, value in schedule.items() if value)]


def _if_exists(arguments: Namespace, default: output_folder.IfExists) -> output_folder.IfExists:
    return "resume" if arguments.resume else "overwrite" if arguments.overwrite else default


def _interrupted(signal_number: int, team: Team) -> int:
    if team.leads:
        tell("interrupted; the files hold the fit so far, and --resume carries on")
    return EXIT_SIGNALLED + signal_number


def _is_out_of_memory(error: Exception) -> bool:
    # PyTorch's CPU allocator raises a plain RuntimeError.
    known = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
    return known or "DefaultCPUAllocator" in str(error)
