"""Models of several modules, and an ordinary loop, for the Trainer whose loss is a function."""

import copy

import torch
from torch import nn

import fusefield
from training_cases import ADAM, SMALL_GRID, SMALL_MLP


class Scene(nn.Module):
    def __init__(self, **grid_keys):
        super().__init__()
        self.geometry = fusefield.NetworkWithInputEncoding(2, 4, SMALL_GRID | grid_keys, SMALL_MLP)
        self.codes = nn.Embedding(5, 2)
        self.colour = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
        self.exposure = nn.Parameter(torch.ones(()))
        self.gain = 1.0

    def forward(self, x, views):
        features = torch.cat([self.geometry(x).float(), self.codes(views)], dim=1)
        return self.gain * self.exposure * self.colour(features)


def new_scene(device="cpu", seed=0, **grid_keys):
    torch.manual_seed(seed)
    return Scene(**grid_keys).to(device)


def squared_error(scene, x, views, colours):
    return (scene(x, views) - colours).square().mean()


def rays(seed, device="cpu", n=50):
    generator = torch.Generator().manual_seed(seed)
    x, views = torch.rand(n, 2, generator=generator), torch.randint(5, (n,), generator=generator)
    return x.to(device), views.to(device), (3 * x[:, [0, 1, 0]]).sin().to(device)


def trainer_of(device="cpu", loss=squared_error, optimizer=ADAM, seed=0, **options):
    return fusefield.Trainer(new_scene(device, seed), loss, optimizer, **options)


def steps_of(trainer, seeds):
    device = trainer.model.exposure.device
    return torch.stack([trainer.step(*rays(seed, device)) for seed in seeds])


def ordinary_loop(model, loss, config, batches, after_backward=lambda: None):
    optimizer, losses = fusefield.Optimizer(model, config), []
    for batch in batches:
        optimizer.zero_grad()
        value = loss(model, *batch)
        value.backward()
        after_backward()
        optimizer.step()
        losses.append(value.detach())
    return torch.stack(losses), optimizer


def state_of(model):
    return copy.deepcopy(dict(model.state_dict()))
