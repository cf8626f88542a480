"""Times attention of many queries to few keys, beside PyTorch's. On a GPU that is cuDNN's.

    python benchmarks/attention.py [--rows N] [--shrink N] [--device D]

Times are microseconds, in float16. The exit status is 1 if a result is wrong.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import fusefield
from fusefield.reference.attention import attend
from fusefield.tasks.devices import choose_device
from timing import microseconds

# Heads, their size, keys and queries.
ROWS = (4, 32, 256, 2**18), (8, 64, 1024, 2**18), (16, 64, 3072, 2**17), (8, 128, 2048, 2**17)
TOLERANCE = 5e-3
CHECKED_QUERIES = 2**11

Attention = Callable[..., Tensor]


def by_pytorch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.MATH):
        return scaled_dot_product_attention(q, k, v)


def by_products(q: Tensor, k: Tensor, v: Tensor, top_k: int | None = None) -> Tensor:
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if top_k:
        scores = scores.masked_fill(scores < scores.topk(top_k).values[..., -1:], -torch.inf)
    return scores.softmax(-1) @ v


@torch.no_grad()
def forward(function: Attention, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return [function(*tensors[:3])]


def backward(function: Attention, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch.autograd.grad(function(*tensors[:3]), tensors[:3], tensors[3])


def eikonal(function: Attention, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    results = function(*tensors[:3])
    (slopes,) = torch.autograd.grad(results, tensors[0], tensors[3], create_graph=True)
    return torch.autograd.grad(slopes, tensors[:3], slopes.detach())


def time_of(task: Callable[..., object], function: Attention, tensors: Sequence[Tensor]) -> float:
    return microseconds(lambda _: task(function, tensors), tensors[0].device)


def error_of(
    task: Callable[..., Sequence[Tensor]], ours: partial[Tensor], tensors: Sequence[Tensor]
) -> float:
    q, k, v, upstream = tensors
    few = q[..., :CHECKED_QUERIES, :], k, v, upstream[..., :CHECKED_QUERIES, :]
    exact = partial(attend, scale=q.shape[-1] ** -0.5, top_k=ours.keywords.get("top_k"))
    pairs = zip(task(ours, few), task(exact, [each.double() for each in few]), strict=True)
    return max(float((a - b).norm() / b.norm()) for a, b in pairs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=len(ROWS))
    parser.add_argument("--shrink", type=int, default=1, help="divides the number of queries")
    parser.add_argument("--device")
    args = parser.parse_args()
    device, errors = choose_device(args.device), []
    torch.manual_seed(0)
    whole = partial(fusefield.attention)
    for row in ROWS[: args.rows]:
        n_heads, size, n_keys, n_queries = row
        lengths = n_queries // args.shrink, n_keys, n_keys, n_queries // args.shrink
        tensors = [
            torch.randn(1, n_heads, n, size, device=device).half().requires_grad_(i < 3)
            for i, n in enumerate(lengths)
        ]
        cases = [
            ("forward", forward, whole, by_pytorch),
            ("and backward", backward, whole, by_pytorch),
        ]
        if row == ROWS[0]:
            cases.append(("a loss on the queries' gradient", eikonal, whole, by_products))
            best = partial(fusefield.attention, top_k=8), partial(by_products, top_k=8)
            cases.append(("forward, top_k=8", forward, *best))
        print(f"{n_heads} x {size}, {n_keys} keys")
        for name, task, *functions in cases:
            errors.append(error_of(task, functions[0], tensors))
            ours, theirs = (time_of(task, function, tensors) for function in functions)
            print(f"  {name}: {ours:,} (PyTorch {theirs:,}), error {errors[-1]:.1e}", flush=True)
        if size == 128:
            rough = partial(fusefield.attention, fp8=True)
            time = time_of(forward, rough, tensors)
            print(f"  forward in FP8: {time:,}, error {error_of(forward, rough, tensors):.1e}")
    return int(not all(error <= TOLERANCE for error in errors))


if __name__ == "__main__":
    raise SystemExit(main())
