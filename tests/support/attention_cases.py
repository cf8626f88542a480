"""Attention by its formula, and a loss that takes all its derivatives."""

import torch


def drawn(*shapes, dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator).to(device, dtype).requires_grad_() for s in shapes]


def by_formula(q, k, v, scale=None, top_k=None):
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    losers = scores.sort(dim=-1, descending=True, stable=True).indices[..., top_k or k.shape[-2] :]
    weights = (scores - scores.amax(-1, keepdim=True)).exp().scatter(-1, losers, 0)
    return weights @ v / weights.sum(-1, keepdim=True)


def with_an_eikonal_loss(function, q, k, v, **options):
    values = function(q, k, v, **options)
    upstream = torch.arange(values.numel(), device=q.device).cos().view_as(values).half().to(values)
    first = torch.autograd.grad(values, (q, k, v), upstream, create_graph=True)
    loss = first[0].square().sum() + values.square().sum()
    return values, *first, *torch.autograd.grad(loss, (q, k, v))
