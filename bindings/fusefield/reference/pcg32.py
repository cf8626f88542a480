"""The PCG32 generator with random access. int64 arithmetic wraps, which is all that it needs."""

import torch
from torch import Tensor

MULTIPLIER = 6364136223846793005
INCREMENT = 3
UINT32_MASK = 2**32 - 1


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def first_state(seed: int) -> int:
    return _signed((seed + INCREMENT) * MULTIPLIER + INCREMENT)


def advance(state: int, n_steps: Tensor) -> Tensor:
    """The states that follow after `n_steps`, read as unsigned numbers."""
    states = torch.full_like(n_steps, state)
    multiplier, increment = MULTIPLIER, INCREMENT
    for bit in range(64):
        states = torch.where((n_steps >> bit) & 1 == 1, states * multiplier + increment, states)
        multiplier, increment = _signed(multiplier**2), _signed((multiplier + 1) * increment)
    return states


def word(states: Tensor) -> Tensor:
    """The 32-bit output of each state."""
    mixed = ((states >> 18) & (2**46 - 1)) ^ states
    value = (mixed >> 27) & UINT32_MASK
    turn = (states >> 59) & 31
    # A rotation, without a shift by a tensor, which PyTorch cannot export to ONNX.
    return (value // 2**turn | value * 2 ** (32 - turn)) & UINT32_MASK
