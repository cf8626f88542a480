"""Draws run.py's results as speed-ups over tiny-cuda-nn. Needs matplotlib.

python benchmarks/chart.py results.json docs/speed.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PATHS = {
    "trainer_step": "Trainer.step",
    "module_forward_backward": "module, forward + backward",
    "module_inference": "module, inference",
}


def main(results_path: str, picture_path: str) -> None:
    if Path(picture_path).exists() and Path(picture_path).samefile(results_path):
        sys.exit(f"{picture_path} is the input; give the picture another name")
    results = json.loads(Path(results_path).read_text())
    figure, axes = plt.subplots(figsize=(9, 3.4), layout="constrained")
    width = 0.8 / len(PATHS)
    for i, (path, label) in enumerate(PATHS.items()):
        timed = {k: each for k, each in enumerate(results.values()) if path in each["tcnn"]}
        ratios = [result["tcnn"][path] / result["ours"][path] for result in timed.values()]
        places = [k + (i - (len(PATHS) - 1) / 2) * width for k in timed]
        axes.bar_label(axes.bar(places, ratios, width, label=label), fmt="%.1f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(results)), list(results), fontsize=9)
    axes.set_ylabel("times as fast as tiny-cuda-nn")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(PATHS), frameon=False)
    figure.savefig(picture_path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
