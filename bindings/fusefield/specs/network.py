"""Multilayer perceptrons."""

from dataclasses import dataclass
from functools import cached_property

from fusefield.config.section import Section
from fusefield.specs.activations import ACTIVATIONS, Activation

PADDING = 16
MAX_WIDTH = 2**16
MAX_HIDDEN_LAYERS = 1024
OTYPES = {
    "FullyFusedMLP": "FullyFusedMLP",
    "MegakernelMLP": "FullyFusedMLP",
    "CutlassMLP": "CutlassMLP",
    "MLP": "CutlassMLP",
}
INITS = ("default", "sphere")


@dataclass(frozen=True)
class NetworkSpec:
    otype: str  # only reported: the shape and the device decide what runs
    n_inputs: int  # with padding
    n_outputs: int  # without
    n_neurons: int
    n_hidden_layers: int
    activation: str
    output_activation: str
    bias: bool = False
    skip_connections: tuple[int, ...] = ()  # the matrices whose inputs end in the encoding
    sine_frequency: float | None = None
    softplus_beta: float = 10.0
    init: str = "default"
    sphere_radius: float | None = None  # None leaves it to the grid's box

    @property
    def n_padded_outputs(self) -> int:
        return self.n_outputs + -self.n_outputs % PADDING

    @cached_property
    def matrices(self) -> tuple[tuple[int, int], ...]:
        """(rows, columns) in storage order. Each is row-major, with a row per output neuron."""
        widths = [self.n_inputs, *[self.n_neurons] * self.n_hidden_layers, self.n_padded_outputs]
        return tuple(
            (rows, widths[i] + self.n_inputs * (i in self.skip_connections))
            for i, rows in enumerate(widths[1:])
        )

    @property
    def n_weights(self) -> int:
        return sum(rows * columns for rows, columns in self.matrices)

    @property
    def n_biases(self) -> int:
        """They follow all matrices, one for each row."""
        return (self.n_neurons * self.n_hidden_layers + self.n_padded_outputs) * self.bias

    @property
    def n_params(self) -> int:
        return self.n_weights + self.n_biases

    @property
    def hidden(self) -> Activation:
        return ACTIVATIONS[self.activation]

    def gain_of(self, activation: str) -> float | None:
        """What an activation multiplies its input by, if it has such a setting."""
        gain = ACTIVATIONS[activation].gain
        return getattr(self, gain.key) or 1.0 if gain else None


def parse_network(
    config: object, n_inputs: int, n_outputs: int, path: str = "network"
) -> NetworkSpec:
    section = Section(config, path)
    n_hidden_layers = section.integer("n_hidden_layers", 5, 0, MAX_HIDDEN_LAYERS)
    spec = NetworkSpec(
        otype=OTYPES[section.choice("otype", "MLP", OTYPES)],
        n_inputs=n_inputs,
        n_outputs=n_outputs,
        n_neurons=section.integer("n_neurons", 128, 1, MAX_WIDTH),
        n_hidden_layers=n_hidden_layers,
        activation=section.choice("activation", "ReLU", ACTIVATIONS),
        output_activation=section.choice("output_activation", "None", ACTIVATIONS),
        bias=section.flag("bias", False),
        skip_connections=tuple(sorted(section.indices("skip_connections", n_hidden_layers + 1))),
        sine_frequency=_positive(section, "sine_frequency"),
        softplus_beta=_positive(section, "softplus_beta") or 10.0,
        init=section.choice("init", "default", INITS),
        sphere_radius=_positive(section, "sphere_radius"),
    )
    if spec.sphere_radius and spec.init != "sphere":
        raise section.error("sphere_radius", 'come with "init": "sphere"')
    used = (spec.output_activation, spec.activation if n_hidden_layers else None)
    for name, activation in ACTIVATIONS.items():
        if (gain := activation.gain) and gain.key in section and name not in used:
            section.warn(gain.key, f"has no effect, because no layer's activation is {name}")
    section.warn_about_unknown_keys()
    return spec


def _positive(section: Section, key: str) -> float | None:
    """Bounded so that kernels can divide by it and square it in float32."""
    return section.real(key, None, above=1e-12, below=1e12) if key in section else None
