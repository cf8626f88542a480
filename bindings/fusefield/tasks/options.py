"""The options of the `fusefield` command, and their help."""

import argparse
import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fusefield.errors import ConfigError
from fusefield.specs.network import MAX_WIDTH
from fusefield.tasks import describing, experiment, kinds
from fusefield.tasks.capture_rendering import ORBIT_VIEWS
from fusefield.tasks.exporting.packing import DTYPES
from fusefield.tasks.reading_options import SIDE_SEPARATORS
from fusefield.tasks.rendering import MAX_SIDE, Crop
from fusefield.tasks.variants import Assignment, bundled_experiments, parse_assignment

_MAX_ORBIT_VIEWS = 10_000


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fusefield", description="Train small neural fields.")
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )
    for name, summary, add_options in (
        (
            "fit",
            "fit a field to an image, a video, a volume, a table, a mesh or posed pictures",
            _fit,
        ),
        ("run", "run an experiment file, which may sweep over settings", _run),
        (
            "render",
            "evaluate a saved field at any size or crop, at points, from cameras, or as a mesh",
            _render,
        ),
        ("export", "write a run's weights alone, as a small .safetensors or as .onnx", _export),
        ("info", "list the levels, layers and bytes of a configuration or checkpoint", _info),
        ("doctor", "show what Fusefield finds on this machine, and check one kernel", _doctor),
    ):
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description)
        add_options(command)
    return parser


def _fit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="a picture, a video, a scan, an array, a table, a mesh, a transforms file, or a"
        " folder of frames, DICOM files or posed pictures (default: the bundled photograph)",
    )
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="JSON with encoding, network, loss and optimizer (default: one that suits the data)",
    )
    parser.add_argument(
        "--kind", choices=kinds.KINDS, help="how to read FILE (default: by its contents)"
    )
    parser.add_argument(
        "--held-out",
        type=float,
        metavar="SHARE",
        help="share of scattered samples or of views that is not trained on (default: 0.1 of"
        " samples, every eighth view)",
    )
    for name, default in (("inputs", "all others"), ("targets", "the last")):
        parser.add_argument(
            f"--{name}",
            metavar="COLUMNS",
            help=f"a table's {name}, as names or numbers from 1 with commas (default: {default})",
        )
    parser.add_argument("--shape", metavar="WxH[xD[xT]]", help="of raw values; x changes fastest")
    parser.add_argument("--dtype", metavar="TYPE", help="of raw values, such as uint8 or float32")
    _training(parser, "default: fit; an earlier fit there moves to a new subfolder")


def _run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "experiment",
        type=Path,
        metavar="EXPERIMENT",
        help=f"a JSON file, or one of the bundled {', '.join(bundled_experiments())}",
    )
    _training(parser, "default: runs/ and the experiment's name")


def _training(parser: argparse.ArgumentParser, default_folder: str) -> None:
    batch = experiment.DEFAULT_BATCH
    parser.add_argument(
        "--steps",
        type=_count_up_to(experiment.MAX_STEPS),
        metavar="N",
        help=f"training steps (default: {kinds.DEFAULT_STEPS}, or"
        f" {kinds.RASTER_STEPS_ON_A_CPU} for an image or a volume on the CPU; for a mesh"
        f" {kinds.SURFACE_STEPS}; for a capture"
        f" {kinds.CAPTURE_STEPS['cuda']}, or {kinds.CAPTURE_STEPS['cpu']} on the CPU)",
    )
    parser.add_argument(
        "--batch",
        type=_count_up_to(experiment.MAX_BATCH),
        metavar="N",
        help=f"samples per step (default: {batch['cuda']} on a GPU, {batch['cpu']} on the CPU)",
    )
    _overrides(parser)
    _device(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help=f"results' folder ({default_folder})"
    )
    earlier = parser.add_mutually_exclusive_group()
    earlier.add_argument("--resume", action="store_true", help="carry on with the run in DIR")
    earlier.add_argument("--overwrite", action="store_true", help="replace the run in DIR")


def _render(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        type=Path,
        metavar="CHECKPOINT",
        help="a checkpoint, an export, or a run's folder",
    )
    parser.add_argument(
        "--size",
        type=_size,
        metavar="WxH[xD]",
        help="pixels along each axis, or one number for the longest side (default: the data's)",
    )
    parser.add_argument(
        "--crop",
        type=_crop,
        metavar="X0:X1,Y0:Y1[,Z0:Z1]",
        help="a box in the data's pixels or coordinates; write --crop=-1:1,... if it starts with"
        " a minus (default: everything)",
    )
    parser.add_argument(
        "--points",
        type=Path,
        metavar="FILE",
        help="evaluate at the rows of a .npy file or a table, or at the inputs of a .npz file",
    )
    parser.add_argument(
        "--level",
        type=_finite,
        metavar="VALUE",
        help="for a mesh: the field's value on it (default: 0 for distances, or one that suits)",
    )
    views = parser.add_mutually_exclusive_group()
    views.add_argument(
        "--cameras", type=Path, metavar="FILE", help="for a radiance field: a transforms file"
    )
    views.add_argument(
        "--orbit",
        type=_count_up_to(_MAX_ORBIT_VIEWS),
        metavar="N",
        help=f"for a radiance field: this many views around it (default: {ORBIT_VIEWS})",
    )
    _device(parser)
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="a .png, .tif, .exr, .npy, .nii, .nii.gz, .mp4 or .gif file, a .ply, .obj, .stl or"
        " .glb mesh, or a folder for a radiance field's views (default: render, in a format"
        " that suits the data)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")


def _export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or a checkpoint")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", required=True, help="a .safetensors or .onnx file"
    )
    parser.add_argument(
        "--dtype", choices=DTYPES, default=DTYPES[0], help="of the weights (default: %(default)s)"
    )
    parser.add_argument(
        "--data", type=Path, metavar="FILE", help="the run's data, if it has moved since"
    )
    _device(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")


def _info(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        type=Path,
        metavar="FILE",
        help="a configuration, an experiment, a checkpoint, an export or a run's folder",
    )
    for name, default in (
        ("inputs", describing.DEFAULT_INPUTS),
        ("outputs", describing.DEFAULT_OUTPUTS),
    ):
        parser.add_argument(
            f"--{name}",
            type=_count_up_to(MAX_WIDTH),
            metavar="N",
            help=f"a configuration's number of {name} (default: its data's, or {default})",
        )
    _overrides(parser)


def _doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--benchmark",
        action="store_true",
        help="if nothing is broken, also time a few workloads beside plain PyTorch",
    )


def _overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        type=_assignment,
        dest="overrides",
        metavar="KEY=VALUE",
        help="change one setting, as in optimizer.learning_rate=0.003; may be repeated",
    )


def _device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", metavar="D", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)"
    )


def _count_up_to(maximum: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= maximum):
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 1 to {maximum}")
        return int(text)

    return count


def _finite(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise argparse.ArgumentTypeError(f"{text!r} is not a finite number")


def _assignment(text: str) -> Assignment:
    try:
        return parse_assignment(text)
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _size(text: str) -> tuple[int, ...]:
    sides = re.split(SIDE_SEPARATORS, text)
    return tuple(_count_up_to(MAX_SIDE)(side.strip()) for side in sides)


def _crop(text: str) -> Crop:
    try:
        ends = [
            [float(end) if end.strip() else None for end in p.split(":")] for p in text.split(",")
        ]
        if all(end is None or math.isfinite(end) for pair in ends for end in pair):
            return [(start, end) for start, end in ends]
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not ranges such as 100:300,50:250")
