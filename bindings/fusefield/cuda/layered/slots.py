"""What the plans of a network that goes layer by layer are given each time that they run."""

from typing import NamedTuple

from fusefield.cuda.launch import Value, slots_of


class Values(NamedTuple):
    """Addresses and counts. A plan ignores those that it does not need, and 0 stands for none."""

    encoded: Value
    n_samples: Value
    params: Value
    outputs: Value = 0
    record: Value = 0
    upstream: Value = 0
    encoded_gradient: Value = 0
    # With `n_samples`, these two are where cuda/fused/counted.py looks for them.
    first_sample: Value = 0  # of this chunk; after the first, gradients are added to
    count: Value = 0  # of the whole batch's samples, where that is on the GPU
    gradient: Value = 0
    # A second-order pass; see tangents.py.
    encoded_tangents: Value = 0
    value_upstream: Value = 0
    encoded_value_gradient: Value = 0
    output_tangents: Value = 0


SLOTS = slots_of(Values)
