"""Where a quantised model keeps what, in the form that its kernels read."""

from typing import NamedTuple

from fusefield.specs.model import ModelSpec
from fusefield.specs.network import PADDING, NetworkSpec

# Kernels read the factors of whole tiles, even beyond the last layer's end.
SPARE_FACTORS = 256


class QuantizedLayer(NamedTuple):
    """Both sizes are padded. Each row has two factors: one for its sum, one for its activation.

    With `skips`, the last columns read the encoded inputs in 8 bits.
    """

    n_rows: int
    n_columns: int
    first_weight: int
    first_row: int
    activation: str
    network: NetworkSpec
    skips: bool

    @property
    def weights(self) -> slice:
        return slice(self.first_weight, self.first_weight + self.n_rows * self.n_columns)

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.n_rows)


def quantized_layers(spec: ModelSpec) -> list[QuantizedLayer]:
    if not (network := spec.network):
        return []
    activations = [network.activation] * network.n_hidden_layers + [network.output_activation]
    layers, first_weight, first_row = [], 0, 0
    n_own = network.n_inputs
    for i, ((n_rows, _), activation) in enumerate(zip(network.matrices, activations, strict=True)):
        # A first layer that reads the encoded inputs twice adds the two halves of its weights.
        skips = i > 0 and i in network.skip_connections
        shape = n_rows + -n_rows % PADDING, n_own + network.n_inputs * skips
        layers.append(QuantizedLayer(*shape, first_weight, first_row, activation, network, skips))
        n_own = shape[0]
        first_weight, first_row = layers[-1].weights.stop, layers[-1].rows.stop
    return layers


def level_sizes(spec: ModelSpec) -> list[int]:
    return [lv.n_entries * grid.n_features_per_level for grid in spec.grids for lv in grid.levels]
