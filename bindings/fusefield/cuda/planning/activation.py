"""Activations as the types of include/fusefield/networks/activations.cuh."""

from fusefield.cuda.launch import float_bits, template
from fusefield.specs.network import NetworkSpec


def activation_type(network: NetworkSpec, name: str) -> str:
    gain = network.gain_of(name)
    return f"{name}Activation" if gain is None else template(f"{name}Activation", float_bits(gain))
