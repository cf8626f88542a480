"""What the rules compute: against recordings, and against their formulas where there are none."""

import itertools

import numpy as np
import pytest
import torch

from fusefield.errors import ConfigError
from fusefield.specs.optimizer import parse_optimizer
from fusefield.specs.param_layout import ParamLayout
from training_cases import (
    ADAM,
    MATRICES,
    N_MATRIX_PARAMS,
    RECORDED,
    RECORDED_CONFIGS,
    SGD,
    assert_identical,
    composite,
    halving,
    make_rule,
    relative_error,
    start_and_gradients,
    train,
    trained,
    wrap,
)

RECORDED_MATRICES = ((16, 16), (16, 16))
# tiny-cuda-nn's Novograd never resets its sums, so its recording is no guide.
RECORDED_CASES = sorted(RECORDED_CONFIGS.keys() - {"novograd"})
BOUNDS = [0, *itertools.accumulate(rows * columns for rows, columns in MATRICES)]
DECAYS = {"relative_decay": 0.3, "absolute_decay": 0.05}


def assert_matches_recording(case, device):
    start, gradients = RECORDED["optimizer/start"].to(device), RECORDED["optimizer/grads"]
    rule, params = trained(RECORDED_CONFIGS[case], start, gradients, RECORDED_MATRICES)
    tolerance = 5e-4 if case == "lookahead" else 3e-5
    assert relative_error(params, RECORDED[f"optimizer/{case}/params"]) < tolerance
    if case != "average":  # tiny-cuda-nn adds the initial weights to that mean
        weights = rule.inference_params()
        weights = params if weights is None else weights
        assert relative_error(weights, RECORDED[f"optimizer/{case}/inference_params"]) < 1e-3


@pytest.mark.parametrize("case", RECORDED_CASES)
def test_reference_matches_recording(case):
    assert_matches_recording(case, "cpu")


@pytest.mark.parametrize("case", RECORDED_CASES)
def test_kernels_match_recording(any_gpu, case):
    assert_matches_recording(case, any_gpu.device)


def decay(params, rate):
    return (1 - 0.3 * rate) * params - 0.05 * rate * np.sign(params)


def debiased(average, sample, beta, t):
    return (beta * (1 - beta ** (t - 1)) * average + (1 - beta) * sample) / (1 - beta**t)


def test_novograd_normalizes_each_layer_by_its_own_gradient():
    start, gradients = (tensor.double() for tensor in start_and_gradients(6))
    _, params = trained({"otype": "Novograd", "learning_rate": 0.1, **DECAYS}, start, gradients)
    for begin, end in itertools.pairwise([*BOUNDS, len(start)]):
        expected, first, second = start.numpy()[begin:end], 0, 0
        for t, gradient in enumerate(gradients.numpy()[:, begin:end], 1):
            beta1, beta2 = (0, 0) if t == 1 else (0.9, 0.999)
            second = beta2 * second + (1 - beta2) * (gradient**2).sum()
            first = beta1 * first + (1 - beta1) * gradient / (second**0.5 + 1e-8)
            expected = decay(expected, 0.1) - 0.1 * first
        np.testing.assert_allclose(params[begin:end], expected, atol=1e-6, rtol=0)


def shampoo_by_hand(params, gradients, on_momentum, normalizes):
    def inverse_root(statistics):
        vectors, values, _ = np.linalg.svd(0.99 * statistics + 0.01 * np.eye(len(statistics)))
        return vectors @ np.diag(values**-0.25) @ vectors.T

    run_of_matrix = [0, 1, 1, 2]
    first = second = 0
    lefts, rights, momenta, roots = ([0] * len(MATRICES) for _ in range(4))
    for t, raw in enumerate(gradients, 1):
        gradient = raw + 1e-5 * params
        first, second = debiased(first, gradient, 0.9, t), debiased(second, gradient**2, 0.99, t)
        direction = first / (second**0.5 + 1e-8)
        rest = slice(N_MATRIX_PARAMS, None)
        params[rest] = decay(params[rest], 0.01) - 0.01 * direction[rest]
        for i, shape in enumerate(MATRICES):
            own = slice(BOUNDS[i], BOUNDS[i + 1])
            u = direction[own].reshape(shape)
            g = u if on_momentum else raw[own].reshape(shape)
            lefts[i] = debiased(lefts[i], g @ g.T, 0.9, t)
            rights[i] = debiased(rights[i], g.T @ g, 0.9, t)
            if t > 1:
                momenta[i] = debiased(momenta[i], roots[i][0] @ u @ roots[i][1], 0.9, t)
                rate = 0.01 * (np.linalg.norm(u) / np.linalg.norm(momenta[i]) if normalizes else 1)
                params[own] = decay(params[own], rate) - rate * momenta[i].ravel()
            interval = 3 if t < 100 else 66
            if t == 1 or (t % interval == 0 and t // interval % 3 == run_of_matrix[i]):
                roots[i] = inverse_root(lefts[i]), inverse_root(rights[i])
    return params


@pytest.mark.parametrize(("on_momentum", "normalizes"), [(True, True), (False, False)])
def test_shampoo_follows_its_formulas(on_momentum, normalizes):
    start, gradients = (tensor.double() for tensor in start_and_gradients(140))
    switches = {"cg_on_momentum": on_momentum, "frobenius_normalization": normalizes}
    config = {"otype": "Shampoo", "learning_rate": 0.01, **DECAYS, **switches}
    _, params = trained(config, start, gradients)
    expected = shampoo_by_hand(start.numpy().copy(), gradients.numpy(), on_momentum, normalizes)
    np.testing.assert_allclose(params, expected, atol=1e-6, rtol=0)


def test_shampoo_survives_zero_and_passes_on_nan():
    start, gradients = start_and_gradients(3)
    config = {"otype": "Shampoo", "l2_reg": 0}
    assert_identical(trained(config, start, 0 * gradients)[1], start)
    assert trained(config, start, torch.nan * gradients)[1].isnan().all()


def test_average_is_the_mean_of_the_latest_parameters():
    params, gradients = start_and_gradients(9)
    rule, history = make_rule(wrap("Average", SGD, n_samples=4), params), []
    for gradient in gradients:
        rule.step(params, gradient)
        history.append(params.clone())
        torch.testing.assert_close(rule.inference_params(), torch.stack(history[-4:]).mean(0))


@pytest.mark.parametrize("otype", ["EMA", "Average", "Lookahead"])
def test_weights_written_before_the_first_step_leave_no_trace(otype):
    start, gradients = start_and_gradients(3)
    params = torch.full_like(start, torch.nan)
    rule = make_rule(wrap(otype, SGD), params)
    assert rule.inference_params() is None
    train(rule, params.copy_(start), gradients)
    expected, _ = trained(wrap(otype, SGD), start, gradients)
    assert_identical(rule.inference_params(), expected.inference_params())


def test_ema_averages_nested_inference_weights():
    start, gradients = start_and_gradients(5)
    lookahead = wrap("Lookahead", SGD, n_steps=3)
    rule, params = trained(wrap("EMA", lookahead, decay=0), start, gradients)
    slow = trained(lookahead, start, gradients)[0].inference_params()
    assert_identical(rule.inference_params(), slow)
    assert not torch.equal(slow, params)


@pytest.mark.parametrize("kind", ["matrix", "non_matrix"])
def test_adam_leaves_a_class_alone_that_is_switched_off(kind):
    start, gradients = start_and_gradients(3)
    _, params = trained({**ADAM, f"optimize_{kind}_params": False}, start, gradients)
    is_off = (torch.arange(len(start)) < N_MATRIX_PARAMS) == (kind == "matrix")
    assert_identical(params, torch.where(is_off, start, trained(ADAM, start, gradients)[1]))


@pytest.mark.parametrize("otype", ["Adam", "Novograd", "Shampoo"])
def test_zero_gradient_is_harmless_without_an_epsilon(otype):
    zeros = torch.zeros(2, N_MATRIX_PARAMS + 5)
    assert_identical(trained({"otype": otype, "epsilon": 0}, zeros[0], zeros)[1], zeros[0])


def test_composite_children_see_their_own_matrices():
    start, gradients = start_and_gradients(4)
    adam, novograd = {**ADAM, "l2_reg": 0.1}, wrap("EMA", {"otype": "Novograd"})
    rule, params = trained(composite((66, novograd), (200, adam)), start, gradients)
    head_rule, head = trained(novograd, start[:66], gradients[:, :66], MATRICES[:2])
    _, middle = trained(adam, start[66:266], gradients[:, 66:266], MATRICES[2:])
    assert_identical(params, torch.cat([head, middle, start[266:]]))
    params[-1] = 7
    assert_identical(
        rule.inference_params(), torch.cat([head_rule.inference_params(), params[66:]])
    )


def test_slice_through_matrices_keeps_their_whole_rows():
    layout = ParamLayout(301, MATRICES)
    assert layout.restricted(3, 44) == ParamLayout(41, ((1, 2), (5, 5), (2, 6), (1, 2)))
    assert layout.restricted(1, 3) == ParamLayout(2, ((1, 2),))
    assert layout.restricted(116, 200) == ParamLayout(84, ((1, 7),))


def rates_in_effect(rule, n_steps):
    """For trees of SGD: the rates of the first and the last parameter in each step."""
    rates = []
    for _ in range(n_steps):
        params = torch.zeros(2)
        rule.step(params, torch.full((2,), -1.0))
        rates.append(params.tolist())
    return [list(column) for column in zip(*rates, strict=True)]


def test_decay_runs_from_its_start_to_its_end():
    rule = make_rule(halving(SGD, decay_end=5), torch.zeros(2), ())
    assert rates_in_effect(rule, 10)[0] == [0.5] * 2 + [0.25] * 3 + [0.125] * 5
    assert rule.learning_rate == 0.125
    rule.learning_rate = 2
    assert rates_in_effect(rule, 1)[0] == [2]


def test_nested_rates_multiply():
    children = composite((1, halving(SGD, decay_start=1)), (1, {**SGD, "learning_rate": 4}))
    rule = make_rule(halving(children), torch.zeros(2), ())
    assert rule.learning_rate == 1
    assert rates_in_effect(rule, 3) == [[0.5, 0.25, 0.125], [4, 4, 2]]
    rule.learning_rate = 3
    assert rates_in_effect(rule, 1) == [[0.75], [12]]


@pytest.mark.parametrize("rate", [-1, float("nan"), float("inf"), "0.1", None])
def test_bad_learning_rate_is_refused(rate):
    rule = make_rule(ADAM, torch.zeros(2), ())
    with pytest.raises((TypeError, ValueError), match="learning rate"):
        rule.learning_rate = rate
    assert rule.learning_rate == 0.01


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"otype": "AdamW"}, "otype"),
        ({"learning_rate": -1}, "learning_rate"),
        ({"learning_rate": None}, "learning_rate"),
        ({"beta1": 1}, "beta1"),
        ({"beta2": 1 - 1e-9}, "beta2"),
        ({"epsilon": float("nan")}, "epsilon"),
        ({"adabound": "yes"}, "adabound"),
        ({"otype": "Shampoo", "identity": 0}, "identity"),
        ({"otype": "EMA", "decay": 1}, "decay"),
        ({"otype": "Average", "n_samples": 10**9}, "n_samples"),
        ({"otype": "Batched", "batch_size_multiplier": 0}, "batch_size_multiplier"),
        ({"otype": "Lookahead", "n_steps": 0}, "n_steps"),
        ({"otype": "Lookahead", "alpha": 2}, "alpha"),
        (halving(ADAM, decay_interval=0), "decay_interval"),
        (wrap("EMA", [ADAM]), "nested"),
        (wrap("Composite", []), "nested"),
        (wrap("EMA", composite((1, SGD), (2, {"beta1": "x"}))), r"nested.nested\[1\].beta1"),
        (composite((-1, SGD)), r"nested\[0\].n_params_to_optimize"),
        (composite((6, SGD), (5, SGD)), r"nested\[1\].n_params_to_optimize"),
        (composite((6, composite((7, SGD)))), r"nested\[0\].nested\[0\].n_params_to_optimize"),
    ],
)
def test_bad_configuration_names_its_key(config, key):
    with pytest.raises(ConfigError, match=f"^optimizer.{key} is "):
        make_rule(config, torch.zeros(10), ())


def test_an_average_beyond_any_memory_is_refused():
    params = torch.empty(2**24, device="meta")
    make_rule(wrap("Average", SGD, n_samples=4096), params, ())
    with pytest.raises(ConfigError, match="optimizer.nested.n_samples is 4097.*at most 4096"):
        make_rule(wrap("EMA", wrap("Average", SGD, n_samples=4097)), params, ())


def test_configuration_that_contains_itself_is_refused():
    config = {"otype": "EMA"}
    config["nested"] = config
    with pytest.raises(ConfigError, match="nested more than"):
        parse_optimizer(config)


def test_unknown_key_warns_and_has_no_effect():
    with pytest.warns(UserWarning, match="optimizer.nested.learningrate.*'learning_rate'"):
        spec = parse_optimizer(wrap("EMA", {"learningrate": 5}, full_precision=True))
    assert spec == parse_optimizer({"otype": "EMA"})
