"""Modules and inputs for the CPU back end."""

import math

import torch

import fusefield


def build(n_inputs, encoding, network=None, n_outputs=3):
    """With tables and biases that are large enough to matter."""
    if network is None:
        module = fusefield.Encoding(n_inputs, encoding).cpu()
    else:
        module = fusefield.NetworkWithInputEncoding(n_inputs, n_outputs, encoding, network).cpu()
    others = module.params.data[sum(map(math.prod, module._spec.matrices)) :]
    others.copy_(random(len(others), seed=2, low=-1))
    assert module.backend == "cpu"
    return module


def random(*shape, seed=0, low=0.0, high=1.0):
    return low + (high - low) * torch.rand(shape, generator=torch.Generator().manual_seed(seed))
