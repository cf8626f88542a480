"""The two processes of test_distributed.py: `two_ranks.py DEVICE FOLDER`."""

import datetime
import importlib
import math
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import fusefield
from scenes import new_scene, rays, squared_error, state_of
from training_cases import (
    ADAM,
    EVERY_OPTIMIZER,
    L2,
    OPTIMIZERS,
    SGD,
    SMALL_GRID,
    SMALL_MLP,
    batch,
    small_field,
    whole_state,
)

SIZES = [(30, 70), (0, 50), (0, 0), (64, 0), (1, 99), (20, 20)]  # of each rank's batch, by step
TRAINED = {"SGD": SGD, "EMA": OPTIMIZERS["EMA"], "every optimizer": EVERY_OPTIMIZER}


class Parts(torch.nn.Module):
    """Every kind of module, one without parameters included."""

    def __init__(self, seed):
        super().__init__()
        self.grid = fusefield.Encoding(2, SMALL_GRID, seed, torch.float32)
        self.waves = fusefield.Encoding(2, {"otype": "Frequency", "n_frequencies": 2})
        self.network = fusefield.Network(12, 3, SMALL_MLP, seed)
        self.field = small_field(seed=seed)

    def forward(self, x):
        features = torch.cat([self.grid(x), self.waves(x)], dim=1)
        return self.network(features).float() + self.field(x).float()


def share(trainer, step, rank=None):
    """A rank's rows of the step's batch, or all of them."""
    sizes = SIZES[step]
    joined = batch(trainer, step, sum(sizes))
    return joined if rank is None else [tensor.split(sizes)[rank] for tensor in joined]


def train(trainer, steps, rank=None):
    losses = torch.stack([trainer.step(*share(trainer, step, rank)) for step in steps])
    counts = torch.tensor([trainer.n_steps, trainer.skipped_steps])
    return {"losses": losses, "counts": counts, **whole_state(trainer)}


def gradients(model, device, rank=None):
    """Of a sum. DistributedDataParallel notices a missing one only in the next iteration."""
    for step in (0, 1, 4):
        x = torch.rand(sum(SIZES[step]), 2, generator=torch.Generator().manual_seed(step))
        model.zero_grad()
        rows = x if rank is None else x.split(SIZES[step])[rank]
        model(rows.to(device)).float().sum().backward()
    return [param.grad for param in model.parameters()]


def loss_of_rank(scene, step, rank):
    """Only one rank has a gradient for `shift`, and none for `unused`."""
    x, views, colours = rays(2 * step + rank, scene.shift.device)
    return squared_error(scene, x + scene.shift if rank else x, views, colours / (step + rank != 9))


def loss_of_both(scene, step, _):
    return (loss_of_rank(scene, step, 0) + loss_of_rank(scene, step, 1)) / 2


def train_a_scene(device, loss, rank=0, group=None, file=None):
    """With a `file`, the run goes through it halfway. The second rank spoils the last step."""

    def new_trainer(seed):
        scene = new_scene(seed=seed)
        scene.shift, scene.unused = (torch.nn.Parameter(torch.full((2,), 0.01)) for _ in "ab")
        scene.large = torch.nn.Parameter(torch.zeros(2**16))
        return fusefield.Trainer(
            scene.to(device),
            lambda scene, *batch: loss(scene, *batch) + (scene.large - batch[1]).mean(),
            SGD | {"l2_reg": 0.01},
            group,
            capture=False,
        )

    trainer = new_trainer(rank)
    losses = [trainer.step(step, rank if group else 0.5) for step in range(3)]
    if file:
        trainer.save(file)
        trainer = new_trainer(7)
        trainer.restore(file)
    losses += [trainer.step(step, rank if group else 0.5) for step in (3, 4, 8)][:2]
    counts = torch.tensor([trainer.n_steps, trainer.skipped_steps])
    return {"losses": torch.stack(losses), "counts": counts, **state_of(trainer.model)}


def error_of(function, *arguments):
    try:
        function(*arguments)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def run(rank, device, folder):
    world, results = distributed.group.WORLD, {}

    def new_trainer(optimizer, group=world, **keys):
        return fusefield.Trainer(small_field(device, seed=rank, **keys), L2, optimizer, group)

    for name, optimizer in TRAINED.items():
        results[name] = train(new_trainer(optimizer), range(len(SIZES)), rank)

    trainer = new_trainer(EVERY_OPTIMIZER)
    results["before a bad step"] = train(trainer, [0], rank)
    x, targets = share(trainer, 0, rank)
    results["bad loss"] = trainer.step(x, targets * (math.nan if rank else 1))
    results["after a bad step"] = train(trainer, [2], rank)

    half = small_field(device, seed=rank, stochastic_interpolation=True).half()
    trainer = fusefield.Trainer(half, L2, EVERY_OPTIMIZER, world)
    train(trainer, range(3), rank)
    trainer.save(folder / f"checkpoint {rank}")
    results["unbroken"] = train(trainer, range(3, 6), rank)
    loaded = fusefield.Trainer.load(folder / "checkpoint 0", device, world)
    results["resumed"] = train(loaded, range(3, 6), rank)

    second_alone = distributed.new_group([1])
    if rank == 1:
        results["subgroup"] = train(new_trainer(SGD, second_alone), [0])
    results["errors"] = [
        error_of(new_trainer, {**ADAM, "beta1": 0.5 * rank}),
        error_of(fusefield.Trainer.load, folder / f"checkpoint {rank}", device, world),
        error_of(new_trainer, ADAM, second_alone),
    ]

    results["scene"] = train_a_scene(device, loss_of_rank, rank, world, folder / f"scene {rank}")
    parts = Parts(seed=rank).to(device)
    for name, model in {"parts": parts, "no parameters": Parts(0).waves.to(device)}.items():
        shared = DistributedDataParallel(model, find_unused_parameters=False)
        results[name] = gradients(shared, device, rank)
    return results


def main(rank, device, folder):
    meeting, patience = (folder / "meeting").as_uri(), datetime.timedelta(seconds=240)
    distributed.init_process_group("gloo", meeting, patience, world_size=2, rank=rank)
    torch.save(run(rank, device, folder), folder / f"results {rank}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    # Imports take most of the time, so both ranks are forked after them.
    importlib.import_module("torch._dynamo")
    arguments = sys.argv[1], Path(sys.argv[2])
    torch.multiprocessing.start_processes(main, arguments, nprocs=2, start_method="fork")
