"""The sphere that `"init": "sphere"` asks for, and whether a model can start as one."""

from __future__ import annotations

from dataclasses import dataclass

from fusefield.errors import ConfigError
from fusefield.specs.columns import ScaledInput, columns_of, constants_of
from fusefield.specs.encoding import EncodingSpec
from fusefield.specs.grid import MAX_DIMS, Grid
from fusefield.specs.network import NetworkSpec

RECTIFIERS = ("ReLU", "LeakyReLU", "Softplus")
# Softplus rounds the cone's tip off over about 1 / (beta * the first layer's gain). That gain is
# raised until this length is 1 / SHARPNESS of the radius. Much more would make training jumpy.
SHARPNESS = 16
MAX_GAIN = 2**12  # beyond it, the last layer's weights vanish in float16
MAX_SCALE = 2.0**24


@dataclass(frozen=True)
class Axis:
    """A coordinate, measured from the centre, is (the value in `column` - `centre`) / `scale`."""

    column: int
    centre: float
    scale: float


@dataclass(frozen=True)
class Sphere:
    axes: tuple[Axis, ...]
    radius: float
    least_gain: float
    constant: tuple[int, float] | None  # without biases: the column that stands in, and its value


def plan_sphere(n_inputs: int, encoding: EncodingSpec, network: NetworkSpec) -> Sphere:
    if network.activation not in RECTIFIERS:
        raise _needs(f"network.activation to be one of {', '.join(RECTIFIERS)}")
    if network.output_activation != "None":
        raise _needs('network.output_activation to be "None"')
    if not network.n_hidden_layers:
        raise _needs("network.n_hidden_layers to be at least 1")

    box = _box_of_grids(encoding)
    centres = {index: low + side / 2 for index, (low, side) in box.items()}
    axes = _find_axes(encoding, centres or dict.fromkeys(range(n_inputs), 0.0), bool(box))
    n_least_neurons = 2 * len(axes) + (not network.bias)
    if network.n_neurons < n_least_neurons:
        raise _needs(f"network.n_neurons to be at least {n_least_neurons}")

    constant = None
    if not network.bias:
        constant = next((item for item in constants_of(encoding).items() if item[1]), None)
        if constant is None:
            raise _needs('a constant, and this encoding is not padded with ones: add "bias": true')

    radius = network.sphere_radius or min((side for _, side in box.values()), default=2) / 4
    least_gain = SHARPNESS / (network.softplus_beta * radius) * (network.activation == "Softplus")
    if least_gain > MAX_GAIN:
        least = f"{SHARPNESS / MAX_GAIN:g}"
        raise _needs(f"network.softplus_beta times network.sphere_radius to be at least {least}")
    if max(radius, *(abs(axis.centre / axis.scale) for axis in axes)) > MAX_SCALE:
        raise _needs("network.sphere_radius, and the encoding's bounds and offset, within 2^24")
    return Sphere(axes, radius, least_gain, constant)


def _needs(what: str) -> ConfigError:
    return ConfigError(f'network.init is "sphere", which needs {what}')


def _box_of_grids(encoding: EncodingSpec) -> dict[int, tuple[float, float]]:
    """The low end and the length of each input's range, in the first grid that reads it."""
    box: dict[int, tuple[float, float]] = {}
    for grid in encoding.leaves:
        if isinstance(grid, Grid):
            lows, highs = grid.bounds or ((0.0,) * MAX_DIMS, (1.0,) * MAX_DIMS)
            for index, low, high in zip(grid.inputs, lows, highs, strict=False):
                box.setdefault(index, (low, high - low))
    return box


def _find_axes(
    encoding: EncodingSpec, centres: dict[int, float], has_grid: bool
) -> tuple[Axis, ...]:
    axes: dict[int, Axis] = {}
    for i, column in enumerate(columns_of(encoding)):
        if not isinstance(column, ScaledInput) or abs(column.scale) < 1 / MAX_SCALE:
            continue
        if column.input in centres:
            centre = centres[column.input] * column.scale + column.offset
            axes.setdefault(column.input, Axis(i, centre, column.scale))
    missing = sorted(centres.keys() - axes.keys())
    if missing:
        remedy = (
            'concatenate an Identity to the encoding, in a Composite whose children have "dims"'
        )
        if has_grid:
            remedy = f'add "include_input": true to a grid outside any Sum or Product, or {remedy}'
        raise _needs(f"the network to see input {missing[0]} itself: {remedy}")
    return tuple(axes[index] for index in sorted(axes))
