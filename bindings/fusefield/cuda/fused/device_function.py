"""A model's forward pass as CUDA source, for other people's kernels."""

import math
import re
from collections.abc import Iterator

import torch

from fusefield.cuda.encodings.grid import grid_type, level_argument
from fusefield.cuda.encodings.splines import spline_level, spline_type
from fusefield.cuda.encodings.tree import encoding_type
from fusefield.cuda.launch import Argument, template
from fusefield.cuda.planning.activation import activation_type
from fusefield.specs.model import ModelSpec
from fusefield.specs.network import NetworkSpec


def device_function(spec: ModelSpec, name: str) -> str:
    require_identifier(name)
    body = [
        f"ThreadEncoding<{encoding_type(spec, torch.float32)}> encoding(inputs);",
        *_look_ups(spec),
        *(_layers(spec.network) if spec.network else ["encoding.write(outputs);"]),
    ]
    parameters = "(const float* params, const float* inputs, float* outputs)"
    # Within our namespace, the user's own Box or Grid cannot be mistaken for ours.
    return (
        '\n#include "fusefield/device_function.cuh"\n\n'
        f"namespace fusefield {{\nDEVICE void model_{name}{parameters} {{\n"
        + "".join(f"  {line}\n" for line in body)
        + f"}}\n}}\n\n__device__ void {name}{parameters} {{\n"
        f"  fusefield::model_{name}(params, inputs, outputs);\n}}\n"
    )


def require_identifier(name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
        raise ValueError(f"name is {name!r}, but must be a C++ identifier")


def _look_ups(spec: ModelSpec) -> Iterator[str]:
    for i, grid in enumerate(spec.grids):
        yield f"using Grid{i} = {(grid_type if grid.has_tcnn_form else spline_type)(spec, grid)};"
        for level in grid.levels:
            if grid.has_tcnn_form:
                method, argument = "look_up", level_argument(spec, level)
            else:
                method, argument = "blend", spline_level(spec, grid, level)
            if level.is_active:
                yield f"encoding.{method}<Grid{i}>(params, {{{_listed(argument)}}});"


def _listed(argument: Argument) -> str:
    if isinstance(argument, dict | tuple):
        return ", ".join(
            map(_listed, argument.values() if isinstance(argument, dict) else argument)
        )
    return f"{argument.hex()}f" if isinstance(argument, float) else str(argument)


def _layers(network: NetworkSpec) -> Iterator[str]:
    yield f"float encoded[{max(network.n_inputs, 1)}];"
    yield "encoding.write(encoded);"
    if network.n_hidden_layers:
        yield f"float hidden[{network.n_neurons}];"
    first_weight, first_bias = 0, network.n_weights
    for i, (n_rows, n_columns) in enumerate(network.matrices):
        is_last = i == network.n_hidden_layers
        n_skipped = network.n_inputs * (i in network.skip_connections)
        layer = template(
            "thread_layer",
            activation_type(network, network.output_activation if is_last else network.activation),
            network.n_outputs if is_last else n_rows,
            n_columns - n_skipped,
            n_skipped,
            math.gcd(4, first_weight, n_columns),
        )
        biases = f"params + {first_bias}" if network.bias else "nullptr"
        arrays = "hidden" if i else "encoded", "encoded", "outputs" if is_last else "hidden"
        yield f"{layer}(params + {first_weight}, {biases}, {', '.join(arrays)});"
        first_weight, first_bias = first_weight + n_rows * n_columns, first_bias + n_rows
