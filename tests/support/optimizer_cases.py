"""Optimizers with every option, and their comparison with the float64 reference."""

import torch

from training_cases import ADAM, N_PARAMS, SGD, make_rule, start_and_gradients, train, trained

DECAYS = {"relative_decay": 0.3, "absolute_decay": 0.05}
ADAM_WITH_EVERYTHING = {
    **ADAM,
    **DECAYS,
    "beta2": 0.9999,
    "l2_reg": 0.01,
    "non_matrix_l2_reg": 0.02,
    "non_matrix_learning_rate_factor": 2,
    "gradient_clipping_magnitude": 0.03,
    "clipping_magnitude": 0.45,
    "adabound": True,
}
LEAVES = {
    "adam": ADAM,
    "adam_with_everything": ADAM_WITH_EVERYTHING,
    "adam_without_memory": {**ADAM, "beta1": 0, "beta2": 0, "epsilon": 1e-3},
    "adam_dense": {**ADAM, "skip_zero_grad_non_matrix_params": False},
    "adam_for_matrices": {**ADAM, "optimize_non_matrix_params": False},
    "adam_for_tables": {**ADAM, "optimize_matrix_params": False},
    "sgd": {**SGD, "l2_reg": 0.01},
    "novograd": {"otype": "Novograd", "learning_rate": 0.05, **DECAYS},
    "shampoo": {"otype": "Shampoo", "learning_rate": 0.01, "epsilon": 1e-3, **DECAYS},
}


def assert_matches_reference(config, device, n_steps=12, n_params=N_PARAMS, offset=0):
    start, gradients = start_and_gradients(n_steps, n_params)
    exact_rule, exact = trained(config, start.double(), gradients)
    padded = torch.full((offset + n_params + 4,), 7.0, device=device)
    params = padded[offset:-4].copy_(start)
    rule = make_rule(config, params)
    train(rule, params, gradients)

    assert (padded[:offset] == 7).all()
    assert (padded[-4:] == 7).all()
    same = {"check_device": False, "check_dtype": False}
    torch.testing.assert_close(params, exact, rtol=0, atol=3e-6, **same)
    weights, exact_weights = rule.inference_params(), exact_rule.inference_params()
    torch.testing.assert_close(weights, exact_weights, rtol=0, atol=3e-6, **same)
    state = rule.state_dict()
    for name, expected in exact_rule.state_dict().items():
        # Shampoo's roots magnify the rounding of its statistics.
        tolerance = 1e-3 if "root" in name or "momentum" in name else 1e-5
        scale = float(expected.abs().max()) if expected.numel() else 0
        torch.testing.assert_close(state[name], expected, rtol=0, atol=tolerance * scale, **same)
