"""A graph from torch.compile, split into what the host computes and what a GPU can replay."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusefield.autodiff.operators.passes import LEVELS_RADIX
from fusefield.base.nested import flatten
from fusefield.training.general.replay import rewrites
from fusefield.training.general.replay.obstacles import (
    BEYOND_THE_LOSS,
    Frame,
    Obstacle,
    line_of_node,
)
from fusefield.training.general.replay.replays import Call, Program

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_NOT_REPLAYABLE = {
    **dict.fromkeys(
        ("synchronize", "synchronize_device", "synchronize_stream"), "waits for the GPU"
    ),
    **dict.fromkeys(("set_", "resize_"), "gives a tensor other memory; write to it in place"),
    "tag_activation_checkpoint": "checkpoints activations, which a traced loss would not do",
}


def minimise(loss: Tensor) -> Tensor:
    """Marks the loss in the graph."""
    return loss.detach()


class GraphProgram(Program):
    """Python's numbers reach the graph as inputs. Those that only scale or shift a tensor are fed
    to each replay. Any other is fixed in a capture, and so is part of the call's key.
    """

    def __init__(self, traced: fx.GraphModule, inputs: Sequence[Any], device: torch.device) -> None:
        super().__init__()
        nodes = list(traced.graph.nodes)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        on_host = _host_nodes(nodes)
        on_device = [node for node in nodes if node not in on_host and node.op != "output"]
        _require_replayable(on_device, device)
        given = dict(zip(placeholders, inputs, strict=True))
        params = [n for n in on_device if isinstance(given.get(n), torch.nn.Parameter)]
        tensors = [n for n in on_device if n in given and n not in params]

        fed: list[fx.Node] = []
        levels: list[fx.Node] = []  # which a replay reads from the device anyway
        self._keyed: list[fx.Node] = []
        for node in filter(on_host.__contains__, nodes):
            users = [user for user in node.users if user not in on_host and user.op != "output"]
            types = {rewrites.type_of_number(user, node) for user in users}
            if users and all(rewrites.is_level_count(user, node) for user in users):
                levels.append(node)
            elif users:
                (fed if len(types) == 1 and None not in types else self._keyed).append(node)
        self.number_types = [_type_of_fed(node, on_host) for node in fed]

        # An operation in place returns its input, which must stay the same object.
        same = {id(node.meta["example_value"]): node for node in (*params, *tensors)}
        outputs = [same.get(id(each.meta.get("example_value")), each) for each in nodes[-1].args[0]]
        self._is_from_host = [each in on_host or each in given for each in outputs]
        from_host = list(itertools.compress(outputs, self._is_from_host))
        groups = params, self._keyed, levels, tensors, fed, from_host
        steps = [node for node in nodes if node in on_host and node not in given]
        self._host = _function_of(traced, placeholders, steps, groups).forward

        loss = next(node.args[0] for node in nodes if node.target is minimise)
        from_device = (each for each in outputs if each not in from_host)
        results = loss, [None if each.target is minimise else each for each in from_device]
        arguments = [*params, *self._keyed, *levels, *tensors, *fed]
        steps = [node for node in on_device if node not in given]
        self._device = _function_of(traced, arguments, steps, results)
        rewrites.rewrite(self._device, n_fed=len(fed))

    def call(self, inputs: Sequence[Any], step: Callable[[Call], list[Any]]) -> list[Any]:
        """The outputs of the traced graph, from a `step` of its call."""
        params, keyed, levels, tensors, fed, from_host = self._host(*inputs)
        identities = [
            (id(each), each.data_ptr(), each.shape, each.requires_grad) for each in params
        ]
        key = tuple(keyed), *identities, *[count // LEVELS_RADIX for count in levels]
        outputs = step(Call(self, key, (*params, *keyed, *levels), tensors, fed))
        if not from_host:
            return outputs
        sources = iter(outputs), iter(from_host)
        return [next(sources[is_from_host]) for is_from_host in self._is_from_host]

    def forward(
        self, context: Any, tensors: Sequence[Tensor], numbers: Sequence[Any]
    ) -> tuple[Tensor, Any]:
        loss, outputs = self._device.forward(*context, *tensors, *numbers)
        return loss, [each.detach() if isinstance(each, Tensor) else each for each in outputs]

    def locate(self, stack: list[Frame]) -> str:
        file, lines = self._device.forward.__code__.co_filename, self._device.code.splitlines()
        names = [lines[number - 1].split()[0] for each, number in stack if each == file]
        nodes = [node for node in self._device.graph.nodes if node.name in names]
        return line_of_node(nodes[0]) if nodes else BEYOND_THE_LOSS

    def describe_change(self, before: Any, after: Any) -> str:
        for node, old, new in zip(self._keyed, before[0], after[0], strict=True):
            if old != new:
                user = next(each for each in node.users if not _is_number(each))
                return f"a number that {line_of_node(user)} uses"
        return "a parameter's identity"


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), _NUMBERS)


def _host_nodes(nodes: list[fx.Node]) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for node in nodes:
        value, sources = node.meta.get("example_value"), node.all_input_nodes
        if node.op != "placeholder":
            is_on_host = _is_number(node) and bool(sources) and found.issuperset(sources)
        elif isinstance(value, Tensor):  # a float comes as a tensor on the CPU
            is_on_host = value.is_cpu and all(user.target == "item" for user in node.users)
        else:
            is_on_host = True
        if is_on_host:
            found.add(node)
    return found


def _type_of_fed(number: fx.Node, on_host: set[fx.Node]) -> Any:
    user = next(each for each in number.users if each not in on_host and each.op != "output")
    return rewrites.type_of_number(user, number)


def _require_replayable(nodes: list[fx.Node], device: torch.device) -> None:
    for node in sorted(nodes, key=lambda node: node.op == "placeholder"):  # whose lines are vague
        values: list[Any] = []
        flatten(node.meta.get("example_value"), values)
        if node.op != "placeholder":
            flatten([each.meta.get("example_value") for each in node.all_input_nodes], values)
        for each in values:
            if isinstance(each, Tensor) and each.device != device:
                raise Obstacle(
                    f"{line_of_node(node)} uses a tensor on {each.device}, and the model is on"
                    f" {device}"
                )
        name = getattr(node.target, "__name__", str(node.target))
        if node.op.startswith("call") and name in _NOT_REPLAYABLE:
            raise Obstacle(f"{line_of_node(node)} {_NOT_REPLAYABLE[name]}")


def _function_of(
    traced: fx.GraphModule, arguments: list[fx.Node], steps: list[fx.Node], results: Any
) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(arguments)}
    for node, copy in copies.items():
        copy.meta = dict(node.meta)
    for node in steps:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.node.map_arg(results, copies.__getitem__))
    return fx.GraphModule(traced, graph)
