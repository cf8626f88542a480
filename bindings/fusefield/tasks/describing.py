"""The levels, layers, parameters and bytes of a configuration or a checkpoint."""

import math
from pathlib import Path

from fusefield.errors import ConfigError
from fusefield.specs.model import ModelSpec
from fusefield.tasks import capture_defaults
from fusefield.tasks.captures.orbit import Orbit
from fusefield.tasks.captures.reading import Capture
from fusefield.tasks.data import Surface, format_size
from fusefield.tasks.defaults import bundled_sections, unscaled_grids
from fusefield.tasks.domain import Domain
from fusefield.tasks.errors import TaskError, counted
from fusefield.tasks.experiment import Choices, caching_reader, naming, resolve
from fusefield.tasks.exporting.files import export_dtype
from fusefield.tasks.kinds import parse_sections
from fusefield.tasks.messages import format_table
from fusefield.tasks.saved_runs import SavedRun, checkpoint_at, header_of
from fusefield.tasks.variants import Assignment, Config, load_variants, locate

DEFAULT_INPUTS, DEFAULT_OUTPUTS = 2, 3
_BYTES_PER_PARAMETER = 4
_UNSCALED = (
    "A grid has no scale, and is shown as a module builds it. fit and run take its finest level"
    " from the data; to see that, add --set data.path=FILE."
)


def describe(
    path: Path, overrides: list[Assignment], n_inputs: int | None, n_outputs: int | None
) -> str:
    """Allocates no parameters, so a model may be far too large for this machine."""
    if is_checkpoint(path):
        if overrides or n_inputs or n_outputs:
            raise TaskError(
                f"{path} is a checkpoint, which --set, --inputs and --outputs cannot change"
            )
        return _describe_checkpoint(checkpoint_at(path))
    read, parts = caching_reader(), []
    for variant in load_variants(locate(path), overrides):
        config = variant.config()
        if "frames" in config:
            raise TaskError(f"{path} is a transforms file; name it as the data of an experiment")
        if "data" in config or not {"encoding", "network"} & set(config):
            experiment, data = resolve(variant, read, "cpu", Choices())
            if isinstance(data, Capture):
                if n_inputs or n_outputs:
                    raise TaskError("--inputs and --outputs cannot change a radiance field")
                title = [f"== {variant.name} =="] if variant.name else []
                parts.append("\n".join([*title, _describe_radiance_field(experiment.sections)]))
                continue
            config, widths = experiment.sections, (data.n_inputs, data.n_outputs)
            if n_inputs not in (None, data.n_inputs) and not isinstance(data, Surface):
                config = variant.config(bundled_sections(data))  # the data says nothing of it
        else:
            widths = DEFAULT_INPUTS, DEFAULT_OUTPUTS
        widths = n_inputs or widths[0], n_outputs or widths[1]
        try:
            with naming(variant):
                spec = parse_sections(config, *widths)
        except ConfigError as error:
            raise ConfigError(
                f"{error} (with --inputs {widths[0]} --outputs {widths[1]})"
            ) from error
        lines = [f"== {variant.name} =="] if variant.name else []
        lines.append(describe_model(spec))
        if unscaled_grids(config.get("encoding", {}), widths[0]):
            lines.append(_UNSCALED)
        parts.append("\n".join(lines))
    return "\n\n".join(parts)


def is_checkpoint(path: Path) -> bool:
    """A safetensors file starts with its header's length in 8 bytes, and no text starts so."""
    try:
        with checkpoint_at(path).open("rb") as file:
            return file.seekable() and (
                file.read(8)[4:] == bytes(4) or path.suffix == ".safetensors"
            )
    except (OSError, TaskError):
        return path.suffix == ".safetensors" or (path.is_dir() and locate(path) == path)


def describe_model(spec: ModelSpec) -> str:
    network = spec.network
    lines = [f"{counted(spec.n_inputs, 'input')}, {counted(spec.n_outputs, 'output')}", ""]
    for leaf in spec.encoding.leaves:
        inputs = ", ".join(map(str, leaf.inputs))
        lines.append(f"{type(leaf).__name__} of inputs {inputs}: {counted(leaf.width, 'feature')}")
    for grid in spec.grids:
        rows = [("level", "index", "resolution", "entries", "parameters", "bytes")]
        for number, level in enumerate(grid.levels):
            sides = grid.resolutions_of(level)
            is_whole = math.prod(sides) <= level.n_entries
            index = "hashed" if level.hashed else "dense" if is_whole else "tiled"
            n_params = level.n_entries * grid.n_features_per_level
            resolution = " x ".join(f"{side:,}" for side in sides[: None if level.axes else 1])
            sizes = resolution, f"{level.n_entries:,}", *_sizes(n_params)
            rows.append((str(number), index, *sizes))
        lines += ["", format_table(rows, n_text_columns=2)]
    if network:
        rows = [("layer", "activation", "inputs", "outputs", "parameters", "bytes")]
        for number, (n_rows, n_columns) in enumerate(network.matrices):
            is_last = number == network.n_hidden_layers
            activation = network.output_activation if is_last else network.activation
            n_params = n_rows * (n_columns + network.bias)
            rows.append(
                (str(number), activation, f"{n_columns:,}", f"{n_rows:,}", *_sizes(n_params))
            )
        lines += ["", format_table(rows, n_text_columns=2)]
    totals = [
        ("", "parameters", "bytes"),
        ("encoding", *_sizes(spec.n_params - spec.n_network_params)),
        ("network", *_sizes(spec.n_network_params)),
        ("total", *_sizes(spec.n_params)),
    ]
    note = "Bytes are for float32. Layers count their padding to a multiple of 16."
    return "\n".join([*lines, "", format_table(totals), "", note])


def _describe_radiance_field(sections: Config) -> str:
    density, colour = map(describe_model, capture_defaults.parse_sections(sections))
    scene = ", ".join(f"{key} {value}" for key, value in sections["scene"].items())
    return f"Scene: {scene}\n\nDensity: {density}\n\nColour: {colour}"


def _describe_checkpoint(path: Path) -> str:
    saved, dtype = SavedRun.find(path), export_dtype(path)
    contents = f"of weights in {dtype}" if dtype else "with the optimizer's state"
    if saved and isinstance(saved.domain, Orbit):
        return (
            f"{path}: {path.stat().st_size:,} bytes {contents}, after"
            f" {counted(saved.progress.step, 'step')}\n"
            f"Fitted to {saved.experiment['data']['path']} (capture)\n"
            + _describe_radiance_field(saved.experiment)
        )
    header = header_of(path)
    lines = [
        f"{path}: {path.stat().st_size:,} bytes {contents},"
        f" after {counted(header.n_steps + header.skipped_steps, 'step')}"
    ]
    if saved and isinstance(domain := saved.domain, Domain):
        size = f" of {format_size(domain.size)}" if domain.size else ""
        lines.append(f"Fitted to {saved.experiment['data']['path']} ({domain.kind}{size})")
        for name, scale in (("Coordinates", domain.coordinates), ("Values", domain.values)):
            ranges = (f"{a:.10g}:{b:.10g}" for a, b in zip(scale.low, scale.high, strict=True))
            lines.append(f"{name} {','.join(ranges)}")
        if domain.names:
            lines.append(f"Columns {', '.join(domain.names)}")
        if (geometry := domain.geometry) and geometry.affine:
            spacing = "x".join(f"{each:.6g}" for each in geometry.spacing[: header.spec.n_inputs])
            lines.append(f"Spacing {spacing} {geometry.unit or ''}".rstrip())
    return "\n".join([*lines, describe_model(header.spec)])


def _sizes(n_params: int) -> tuple[str, str]:
    return f"{n_params:,}", f"{n_params * _BYTES_PER_PARAMETER:,}"
