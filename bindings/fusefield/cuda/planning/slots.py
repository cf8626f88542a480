"""What the plans of encodings and fused networks are given each time that they run."""

from typing import NamedTuple

from fusefield.cuda.launch import Slot, Value, slots_of


class Values(NamedTuple):
    """Addresses and counts. A plan ignores those that it does not need, and 0 stands for none."""

    x: Value
    n_samples: Value
    params: Value
    outputs: Value = 0
    kept: Value = 0  # what a forward pass leaves for later ones: features, activations, slopes
    end_of_kept: Value = 0
    seed: Value = 0
    first_sample: Value = 0  # of this chunk; after the first, gradients are added to
    count: Value = 0  # of the whole batch's samples, where that is on the GPU
    upstream: Value = 0
    input_gradient: Value = 0
    gradient: Value = 0
    # A second-order pass; see `SecondOrder`.
    directions: Value = 0
    value_upstream: Value = 0
    output_tangents: Value = 0
    # A training step.
    targets: Value = 0
    pdf: Value = 0
    n_batch_samples: Value = 0  # of all chunks together
    loss: Value = 0
    step_status: Value = 0
    upstream_factor: Value = 0


SLOTS = slots_of(Values)
ADAM_STATE = tuple(Slot(1 + len(SLOTS) + i) for i in range(5))  # `AdamState.addresses` come last
