"""How alike two pictures are."""

import torch
from torch import Tensor

_WINDOW, _DEVIATION = 11, 1.5
_FOR_MEANS, _FOR_VARIANCES = 0.01**2, 0.03**2


def ssim(picture: Tensor, reference: Tensor) -> float:
    """The structural similarity of Wang et al., in Gaussian windows of 11 pixels a side.

    Args:
        picture: (height, width, channels), from 0 to 1.
        reference: The same. Its NaN pixels do not count.

    Example:
        >>> picture = torch.rand(16, 16, 3)
        >>> round(radiance.ssim(picture, picture), 6)
        1.0
    """
    is_known = ~reference.isnan()
    x, y = (each.double().where(is_known, 0) for each in (picture, reference))
    weight = _blurred(is_known.double())
    mean_x, mean_y, xx, yy, xy = (
        _blurred(each) / weight.clamp(min=1e-30) for each in (x, y, x * x, y * y, x * y)
    )
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    brightness = (2 * product + _FOR_MEANS) / (squares + _FOR_MEANS)
    structure = (2 * (xy - product) + _FOR_VARIANCES) / (xx + yy - squares + _FOR_VARIANCES)
    return float((brightness * structure * weight).sum() / weight.sum())


def _blurred(values: Tensor) -> Tensor:
    """Only where the whole window fits."""
    for axis in (0, 1):
        n = min(_WINDOW, values.shape[axis])
        taps = ((torch.arange(n).double() - (n - 1) / 2).square() / (-2 * _DEVIATION**2)).softmax(0)
        shifted = [values.narrow(axis, i, values.shape[axis] - n + 1) for i in range(n)]
        values = torch.zeros_like(shifted[0])
        for part, tap in zip(shifted, taps.tolist(), strict=True):
            values.add_(part, alpha=tap)
    return values
