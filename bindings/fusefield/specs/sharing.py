"""Which of a Composite's inputs each of its children reads."""

from fusefield.config.section import Section
from fusefield.errors import ConfigError

Inputs = tuple[int, ...]

_DIMS, _COUNT, _BEGIN = "dims", "n_dims_to_encode", "dims_to_encode_begin"


def share_inputs(nested: list[Section], inputs: Inputs) -> list[Inputs]:
    ranged = [child for child in nested if _DIMS not in child]
    uncounted = [child for child in ranged if _COUNT not in child]
    if uncounted and any(_BEGIN in child for child in ranged):
        raise uncounted[0].error(_COUNT, f"be given, because {_BEGIN} is in use")
    if len(uncounted) > 1:
        raise uncounted[1].error(_COUNT, "be given: only one child can take the remaining inputs")
    has_lists = len(ranged) < len(nested)
    if has_lists and uncounted and uncounted[0] is not ranged[-1]:
        raise uncounted[0].error(_DIMS, f"be given, because a later child has {_COUNT}")
    n_counted = sum(child.integer(_COUNT, 0) for child in ranged)
    remainder = 0 if has_lists else max(len(inputs) - n_counted, 0)

    shares, stop = [], 0
    for child in nested:
        if _DIMS in child:
            dims = _listed(child, len(inputs))
            shares.append(tuple(inputs[i] for i in dims))
            stop = max(stop, max(dims) + 1)
            continue
        start = child.integer(_BEGIN, stop, 0, len(inputs))
        stop = start + child.integer(_COUNT, remainder)
        if stop > len(inputs):
            left = f"{len(inputs) - start}: it starts at input {start} of {len(inputs)}"
            raise child.error(_COUNT, f"be at most {left}")
        shares.append(inputs[start:stop])
    if has_lists and uncounted:
        shares[nested.index(uncounted[0])] = _unread(uncounted[0], shares, inputs)
    return shares


def _listed(child: Section, n_inputs: int) -> Inputs:
    for key in (_COUNT, _BEGIN):
        if key in child:
            raise child.error(key, f"be left out when {_DIMS} is given")
    dims = child.indices(_DIMS, n_inputs)
    if not dims:
        raise child.error(_DIMS, "name at least one input")
    return dims


def _unread(child: Section, shares: list[Inputs], inputs: Inputs) -> Inputs:
    unread = set(inputs).difference(*shares)
    if not unread:
        raise ConfigError(
            f"{child.path}.{_DIMS} must be given: the other children read every input"
        )
    return tuple(index for index in inputs if index in unread)
