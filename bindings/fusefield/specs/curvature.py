"""Whether a model can bend along an input at all, apart from kinks."""

from fusefield.specs.activations import ACTIVATIONS
from fusefield.specs.encoding import (
    Attention,
    Composite,
    EncodingSpec,
    Identity,
    Leaf,
    SphericalHarmonics,
    TriangleWave,
)
from fusefield.specs.grid import BASES, Grid
from fusefield.specs.model import ModelSpec

_CURVED = 2


def why_flat(spec: ModelSpec, axes: tuple[int, ...]) -> str | None:
    """If its Laplacian over those inputs is zero whatever the parameters: what to change."""
    degree = max(_degree(spec.encoding, axis) for axis in axes)
    network, remedies = spec.network, []
    names = [network.output_activation] if network else []
    names += [network.activation] if network and network.n_hidden_layers else []
    if degree >= _CURVED or (degree and any(ACTIVATIONS[name].is_curved for name in names)):
        return None
    if degree and network:
        key = "activation" if network.n_hidden_layers else "output_activation"
        remedies.append(f'a smooth "{key}", such as "Sine", "Tanh" or "Softplus"')
    if any(set(grid.inputs) & set(axes) for grid in spec.grids):
        remedies.append('"interpolation": "Cubic"')
    advice = " and ".join(remedies) or 'an encoding that bends along them, such as "Frequency"'
    return (
        f"this model is made of straight pieces along its inputs {list(axes)}, so its Laplacian is"
        f" zero whatever it learns; use {advice}"
    )


def _degree(node: EncodingSpec, axis: int) -> int:
    """As of a polynomial in that input."""
    if isinstance(node, Composite):
        degrees = [_degree(child, axis) for child in node.children]
        return sum(degrees) if node.reduction == "Product" else max(degrees)
    leaf: Leaf = node.leaves[0]
    if axis not in leaf.inputs or not leaf.width:
        return 0
    if isinstance(leaf, Attention):
        return _CURVED if _degree(leaf.nested, axis) else 0
    if isinstance(leaf, Grid):
        return len(BASES[leaf.interpolation][0]) - 1
    if isinstance(leaf, SphericalHarmonics):
        return leaf.degree - 1
    return 1 if isinstance(leaf, Identity | TriangleWave) else _CURVED
