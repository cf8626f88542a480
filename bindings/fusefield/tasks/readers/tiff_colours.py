"""A TIFF page's samples as the grey or RGB that they stand for."""

from typing import Any

import numpy as np

from fusefield.tasks.data import Array, Header
from fusefield.tasks.readers import colours
from fusefield.tasks.readers.arrays import as_numbers

WHITE_IS_ZERO, GREY, RGB, PALETTE, CMYK, YCBCR, LAB = 0, 1, 2, 3, 5, 6, 8
NOT_ALPHA, PREMULTIPLIED, ALPHA = 0, 1, 2
_JPEGS = (6, 7)
_ICC_TAG = 34675


def as_shown(values: Array, page: Any, is_image: bool) -> Array:
    """`values` end in the channels, and may be changed."""
    photometric, bits = _photometric(page), page.bitspersample
    if photometric == PALETTE:
        return _from_palette(values, page)
    values = as_numbers(values, "pixels")
    if photometric == LAB and colours.has_levels(values) and values.shape[-1] >= 3:
        return colours.from_lab(values)
    white = colours.white_of(values)
    if colours.has_levels(values) and bits in range(2, 8 * values.itemsize):
        if is_image:
            values = colours.stretched(values, bits)
        else:
            white = 2**bits - 1
    if photometric == WHITE_IS_ZERO and values.dtype.kind == "u":
        values[..., 0] = white - values[..., 0]
    elif photometric not in (WHITE_IS_ZERO, GREY, RGB, CMYK):
        name = getattr(photometric, "name", photometric)
        raise ValueError(
            f"its {name} pixels are not supported with {bits} bits, or in this layout;"
            " save it as RGB"
        )
    if _is_premultiplied(page) and colours.has_levels(values):
        values = colours.unpremultiplied(values, white)
    return colours.from_inks(values, page.tags.valueof(_ICC_TAG)) if photometric == CMYK else values


def keeps_values_apart(page: Any) -> bool:
    """Whether `as_shown` treats all channels alike, and gives no two values the same result."""
    is_unsigned = page.dtype.kind in "ub"
    as_stored = (GREY, RGB) if is_unsigned else (GREY, RGB, WHITE_IS_ZERO)
    return _photometric(page) in as_stored and not (is_unsigned and _is_premultiplied(page))


def profile_of(page: Any) -> bytes | None:
    """That of converted colours would not describe the values."""
    describes_them = page.photometric in (WHITE_IS_ZERO, GREY, RGB, PALETTE, YCBCR)
    return page.tags.valueof(_ICC_TAG) if describes_them else None


def header_of(page: Any, values: Array) -> Header:
    """What another TIFF of these shown `values` must say to mean the same."""
    photometric, extras = _photometric(page), [int(each) for each in page.extrasamples]
    is_grey = photometric in (WHITE_IS_ZERO, GREY)
    if values.shape[-1] != (1 if is_grey else 3) + len(extras):
        if not is_grey:
            return {}
        extras = [NOT_ALPHA] * (values.shape[-1] - 1)  # a microscope's channels, each on a page
    if _is_premultiplied(page) and colours.has_levels(values):
        extras = [ALPHA]
    is_inverted = photometric == WHITE_IS_ZERO and values.dtype.kind != "u"
    name = "miniswhite" if is_inverted else "minisblack" if is_grey else "rgb"
    return {"photometric": name, "extrasamples": extras}


def _photometric(page: Any) -> Any:
    """Of the decoded samples."""
    if page.photometric == PALETTE and page.parent.is_imagej:
        return GREY  # a microscope's colour table is only a way to show its measurements
    if page.photometric == YCBCR and page.compression in _JPEGS and page.planarconfig == 1:
        return RGB
    return page.photometric


def _is_premultiplied(page: Any) -> bool:
    return tuple(page.extrasamples) == (PREMULTIPLIED,)


def _from_palette(values: Array, page: Any) -> Array:
    table = page.colormap.T
    table = (table >> 8 if table.max() > 255 else table).astype(np.uint8)
    extras = values[..., 1:] * (255 / (2**page.bitspersample - 1))
    shown = np.take(table, values[..., 0], axis=0)
    return np.concatenate([shown, extras.round().astype(np.uint8)], axis=-1)
