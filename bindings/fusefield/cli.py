"""The `fusefield` command."""

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from fusefield.errors import ConfigError, KernelError
from fusefield.resources import DATA_DIR
from fusefield.tasks import fit_image
from fusefield.tasks.devices import choose_device
from fusefield.tasks.errors import TaskError

MAX_STEPS = 10**9
MAX_BATCH = 2**24
EXIT_FAILED = 1
EXIT_INTERRUPTED = 130  # as shells report Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A failure with a known cause is one line."""
    arguments = _build_parser().parse_args(argv)
    command: Callable[[argparse.Namespace], int] = arguments.command
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            return command(arguments)
    except KeyboardInterrupt:
        _tell("interrupted")
        return EXIT_INTERRUPTED
    except (ConfigError, KernelError, TaskError) as error:
        _tell(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        _tell("error: out of memory; try a smaller --batch, model or image")
    return EXIT_FAILED


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fusefield", description="Train small neural fields.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    fit = commands.add_parser(
        "fit",
        help="fit a field to an image",
        description="Fit a field to an image, and write reconstruction.png and metrics.json.",
    )
    fit.set_defaults(command=_fit)
    fit.add_argument(
        "image",
        nargs="?",
        type=Path,
        default=DATA_DIR / "astronaut.png",
        metavar="IMAGE",
        help="a PNG, JPEG, TIFF, WebP or similar file (default: the bundled photograph)",
    )
    fit.add_argument(
        "--config",
        type=Path,
        default=DATA_DIR / "config_hash.json",
        metavar="FILE",
        help="JSON with encoding, network, loss and optimizer (default: the bundled hash grid)",
    )
    by_device = "(default: {cuda} on a GPU, {cpu} on the CPU)"
    fit.add_argument(
        "--steps",
        type=_count_up_to(MAX_STEPS),
        metavar="N",
        help=f"training steps {by_device.format_map(fit_image.DEFAULT_STEPS)}",
    )
    fit.add_argument(
        "--batch",
        type=_count_up_to(MAX_BATCH),
        metavar="N",
        help=f"samples per step {by_device.format_map(fit_image.DEFAULT_BATCH)}",
    )
    fit.add_argument(
        "--device", metavar="D", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)"
    )
    fit.add_argument(
        "--out",
        type=Path,
        default=Path("fit"),
        metavar="DIR",
        help="folder for the two files, which replace those of an earlier fit (default: fit)",
    )
    return parser


def _fit(arguments: argparse.Namespace) -> int:
    out: Path = arguments.out
    device = choose_device(arguments.device)
    metrics = fit_image.fit_image(
        arguments.image, arguments.config, out, device, arguments.steps, arguments.batch
    )
    if metrics.status == "diverged":
        raise TaskError(
            f"the fit diverged: its loss or output is not finite after {metrics.steps} steps; "
            f"try a lower optimizer.learning_rate (see {out / fit_image.METRICS_FILE})"
        )
    print(
        f"PSNR {metrics.psnr:.2f} dB after {metrics.steps} steps of {metrics.batch} samples "
        f"in {metrics.seconds:.2f} s (device {metrics.device}, backend {metrics.backend})\n"
        f"Wrote {out / fit_image.RECONSTRUCTION_FILE} and {out / fit_image.METRICS_FILE}"
    )
    if metrics.status == "interrupted":
        _tell("interrupted; the files hold the fit so far")
        return EXIT_INTERRUPTED
    return 0


def _count_up_to(maximum: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= maximum):
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 1 to {maximum}")
        return int(text)

    return count


def _is_out_of_memory(error: Exception) -> bool:
    # PyTorch's CPU allocator raises a plain RuntimeError.
    known = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
    return known or "DefaultCPUAllocator" in str(error)


def _tell(message: str) -> None:
    tqdm.write(f"fusefield: {message}", file=sys.stderr)  # steps around a progress bar
