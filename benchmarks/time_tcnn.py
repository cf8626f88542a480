"""Times the real tiny-cuda-nn's torch modules, in an environment that has it.

python benchmarks/time_tcnn.py [--sweep] [--jit] [NAME ...] > tcnn.json
"""

import argparse
import importlib
import json
import sys

from sweep import sweep_cases
from timing import build, load_workloads, make_batches, microseconds, module_calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only cases whose name starts with one of these")
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--jit", action="store_true", help="switch tiny-cuda-nn's JIT fusion on")
    args = parser.parse_args()
    tcnn = importlib.import_module("tinycudann")
    if "fusefield" in sys.modules:
        parser.error("this tinycudann is Fusefield's; put the real one first on PYTHONPATH")

    results = {}
    for name, workload in (sweep_cases() if args.sweep else load_workloads()).items():
        if not name.startswith(tuple(args.names or [""])):
            continue
        try:
            model = build(tcnn, workload)
            model.jit_fusion = args.jit
            calls = module_calls(model, *make_batches(workload, model.n_output_dims))
            results[name] = {path: microseconds(call) for path, call in calls.items()}
            tcnn.free_temporary_memory()
        except RuntimeError as error:
            print(f"{name}: {error}", file=sys.stderr)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
