"""Optimizer state in the trees of tiny-cuda-nn's snapshots."""

import json

import numpy as np
import pytest
import torch

from fusefield.snapshots.optimizer_state import from_snapshot, to_snapshot
from training_cases import (
    ADAM,
    EVERY_WRAPPER,
    MATRICES,
    N_PARAMS,
    SGD,
    assert_identical,
    composite,
    copy_of_state,
    halving,
    make_rule,
    relative_error,
    start_and_gradients,
    train,
    trained,
    wrap,
)

START, GRADIENTS = start_and_gradients(11)


def outline(tree):
    """The tree with each binary leaf replaced by its bytes per parameter."""
    if isinstance(tree, dict):
        return {key: outline(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [outline(item) for item in tree]
    return len(tree) / N_PARAMS if isinstance(tree, bytes) else tree


def binary(values, dtype="<f4"):
    return np.asarray(values, dtype).tobytes()


def test_tree_has_tiny_cuda_nns_keys_and_types():
    config = composite((N_PARAMS, wrap("Batched", {"learning_rate": 0.25})), (0, SGD))
    config = wrap("EMA", halving(wrap("Average", wrap("Lookahead", config), n_samples=3)))
    adam = {
        "current_step": 0,
        "base_learning_rate": 0.125,
        "first_moments_binary": 4,
        "second_moments_binary": 4,
        "param_steps_binary": 4,
    }
    batched = {
        "nested": adam,
        "current_step": 3,
        "averaged_gradients_binary": 4,
        "averaged_gradients_half_binary": 2,
    }
    both = {
        "nested": [batched, {"current_step": 3, "learning_rate": 0.25}],
        "base_learning_rates": [0.25, 0.5],
        "learning_rate_factor": 0.5,
    }
    lookahead = {"nested": both, "weights_lookahead_binary": 2}
    average = {"nested": lookahead, "weights_samples_binary": 6, "weights_average_binary": 2}
    decay = {"nested": average, "learning_rate": 1, "learning_rate_factor": 0.5}
    rule, _ = trained(config, START, GRADIENTS[:3])
    assert outline(to_snapshot(rule)) == {"nested": decay, "weights_ema_binary": 2}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float16, 5e-4)])
@pytest.mark.parametrize("n_before", [0, 5])
def test_training_resumes_from_a_snapshot(any_gpu, dtype, tolerance, n_before):
    start = START.to(any_gpu.device)
    unbroken_rule, unbroken = trained(EVERY_WRAPPER, start, GRADIENTS)
    rule, params = trained(EVERY_WRAPPER, start, GRADIENTS[:n_before])
    resumed, _ = trained(EVERY_WRAPPER, -start, GRADIENTS[8:])
    from_snapshot(resumed, to_snapshot(rule, dtype))
    train(resumed, params, GRADIENTS[n_before:])
    assert relative_error(params, unbroken.cpu()) < tolerance
    weights = unbroken_rule.inference_params().cpu()
    assert relative_error(resumed.inference_params(), weights) < tolerance


def test_tree_survives_plain_json():
    rule, _ = trained(ADAM, START, GRADIENTS)
    text = json.dumps(
        to_snapshot(rule), default=lambda leaf: {"bytes": list(leaf), "subtype": None}
    )
    loaded = make_rule(ADAM, START)
    from_snapshot(loaded, json.loads(text))
    assert_identical(loaded.state_dict(), rule.state_dict())


def test_adam_counters_are_optional_and_saturate():
    rule = make_rule(ADAM, torch.zeros(3), ())
    tree = {**to_snapshot(rule), "param_steps_binary": binary([5, 40_000, 2**32 - 1], "<u4")}
    from_snapshot(rule, tree)
    assert to_snapshot(rule)["param_steps_binary"] == binary([5, 40_000, 65_535], "<u4")
    del tree["param_steps_binary"]
    from_snapshot(rule, tree)
    assert to_snapshot(rule)["param_steps_binary"] == bytes(12)


def test_batched_gradients_carry_the_loss_scale():
    config = wrap("Batched", SGD, batch_size_multiplier=4)
    rule, _ = trained(config, torch.zeros(2), torch.tensor([[1.0, -2.0]]), ())
    assert to_snapshot(rule)["averaged_gradients_binary"] == binary([32, -64])
    assert to_snapshot(rule, torch.float32)["averaged_gradients_binary"] == binary([0.25, -0.5])


def test_offset_of_a_stored_average_is_dropped():
    rule = make_rule(wrap("Average", SGD, n_samples=4), torch.zeros(1), ())
    tree = {
        "nested": {"current_step": 2, "learning_rate": 0.5},
        "weights_samples_binary": binary([0, 1, 2, 0], "<f2"),
        "weights_average_binary": binary([100.75], "<f2"),
    }
    from_snapshot(rule, tree)
    assert rule.inference_params().tolist() == [1.5]


def test_decay_factor_is_optional():
    rule = make_rule(halving(SGD), START)
    from_snapshot(rule, {"nested": {"current_step": 9, "learning_rate": 1}, "learning_rate": 3})
    assert rule.learning_rate == 3


def test_novograd_measures_non_matrix_parameters_that_a_snapshot_lacks():
    rule, params = trained({"otype": "Novograd"}, START, GRADIENTS)
    tree = to_snapshot(rule)
    assert len(tree["per_layer_second_moments_binary"]) == 4 * len(MATRICES)
    del tree["non_matrix_second_moment_binary"]
    from_snapshot(rule, tree)
    rule.step(params, torch.ones(N_PARAMS))
    assert rule.state_dict()["second_moments"][-1] == rule.layout.layer_sizes[-1]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("current_step", -1, "is -1, but must be an integer"),
        ("current_step", "3", "is '3', but must be an integer"),
        ("base_learning_rate", float("nan"), "is nan, but must be a finite number"),
        ("first_moments_binary", bytes(8), "has 8 bytes, but 301 values take 1204"),
        ("first_moments_binary", {"bytes": [256]}, "is .*but must be binary"),
        ("second_moments_binary", 1204, "is 1204, but must be binary"),
        ("second_moments_binary", ..., "is missing"),
    ],
)
def test_damaged_tree_is_named_and_changes_nothing(key, value, message):
    config = composite((0, SGD), (N_PARAMS, ADAM))
    tree = to_snapshot(make_rule(config, START))
    tree["nested"][1][key] = value
    if value is ...:
        del tree["nested"][1][key]
    rule, _ = trained(config, START, GRADIENTS)
    before = copy_of_state(rule)
    with pytest.raises(ValueError, match=rf"optimizer.nested\[1\].{key} {message}"):
        from_snapshot(rule, tree)
    assert_identical(rule.state_dict(), before)


def test_tree_of_another_shape_is_refused():
    rule = make_rule(composite((1, SGD), (1, SGD)), START)
    with pytest.raises(ValueError, match="optimizer is None, but must be an object"):
        from_snapshot(rule, None)
    with pytest.raises(ValueError, match="optimizer.nested is .*a list of 2"):
        from_snapshot(rule, to_snapshot(make_rule(composite((1, SGD)), START)))


def test_shampoo_has_no_snapshot():
    rule = make_rule({"otype": "Shampoo"}, START)
    with pytest.raises(ValueError, match="Shampoo"):
        to_snapshot(rule)
    with pytest.raises(ValueError, match="Shampoo"):
        from_snapshot(rule, {})
