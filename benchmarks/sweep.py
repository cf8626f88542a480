"""Cases that each change one thing about a workload."""

import copy
from typing import Any

from timing import Workload, load_workloads

# workload, key, values
_CHANGES: list[tuple[str, str, list[Any]]] = [
    ("image", "batch", [2**10, 2**14, 2**16, 2**20, 2**22]),
    ("sdf", "batch", [2**10, 2**14, 2**16, 2**20, 2**22]),
    ("image", "log2_hashmap_size", [12, 17]),
    ("sdf", "log2_hashmap_size", [12, 15, 22, 24]),
    ("sdf", "n_input_dims", [2, 4]),
    ("sdf", "n_features_per_level", [1, 4, 8]),
    ("sdf", "points", ["rays", "surface", "one_cell"]),
    ("image", "points", ["one_cell"]),
    ("image", "network", [None]),
    ("sdf", "network", [None]),
    ("mlp_64", "batch", [2**14, 2**22]),
    ("mlp_64", "n_input_dims", [3, 63, 200]),
    ("mlp_64", "n_neurons", [16, 32, 128]),
    ("mlp_64", "n_hidden_layers", [1, 3, 4, 6, 8]),
    ("oneblob_128", "n_hidden_layers", [1, 2, 3, 8]),
]


def sweep_cases() -> dict[str, Workload]:
    workloads, cases = load_workloads(), {}
    for base, key, values in _CHANGES:
        for value in values:
            case = {
                k: copy.deepcopy(v) for k, v in workloads[base].items() if not k.endswith("_us")
            }
            config = case["config"]
            owner = next(
                o for o in (case, config, config["encoding"], config["network"]) if key in o
            )
            if value is None:
                del owner[key]
            else:
                owner[key] = value
            cases[f"{base} {key}={value}"] = case
    return cases
