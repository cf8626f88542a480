"""Multilayer perceptrons without biases."""

from dataclasses import dataclass

from fusefield.config.section import Section

PADDING = 16
MAX_WIDTH = 2**16
MAX_HIDDEN_LAYERS = 1024
OTYPES = {
    "FullyFusedMLP": "FullyFusedMLP",
    "MegakernelMLP": "FullyFusedMLP",
    "CutlassMLP": "CutlassMLP",
    "MLP": "CutlassMLP",
}
ACTIVATIONS = (
    *("None", "ReLU", "LeakyReLU", "Exponential", "Sigmoid"),
    *("Tanh", "Squareplus", "Softplus", "Sine", "SiLU"),
)


@dataclass(frozen=True)
class NetworkSpec:
    otype: str  # only reported: the shape and the device decide what runs
    n_inputs: int  # with padding
    n_outputs: int  # without
    n_neurons: int
    n_hidden_layers: int
    activation: str
    output_activation: str

    @property
    def n_padded_outputs(self) -> int:
        return self.n_outputs + -self.n_outputs % PADDING

    @property
    def matrices(self) -> tuple[tuple[int, int], ...]:
        """(rows, columns) in storage order. Each is row-major, with a row per output neuron."""
        widths = [self.n_inputs, *[self.n_neurons] * self.n_hidden_layers, self.n_padded_outputs]
        return tuple(zip(widths[1:], widths[:-1], strict=True))

    @property
    def n_params(self) -> int:
        return sum(rows * columns for rows, columns in self.matrices)


def parse_network(
    config: object, n_inputs: int, n_outputs: int, path: str = "network"
) -> NetworkSpec:
    section = Section(config, path)
    spec = NetworkSpec(
        otype=OTYPES[section.choice("otype", "MLP", OTYPES)],
        n_inputs=n_inputs,
        n_outputs=n_outputs,
        n_neurons=section.integer("n_neurons", 128, 1, MAX_WIDTH),
        n_hidden_layers=section.integer("n_hidden_layers", 5, 0, MAX_HIDDEN_LAYERS),
        activation=section.choice("activation", "ReLU", ACTIVATIONS),
        output_activation=section.choice("output_activation", "None", ACTIVATIONS),
    )
    section.warn_about_unknown_keys()
    return spec
