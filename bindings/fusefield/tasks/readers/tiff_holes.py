"""Where a TIFF says that it has no data: in a tag, in mask pages, or in GDAL's files beside it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from fusefield.tasks.data import Array
from fusefield.tasks.errors import counted
from fusefield.tasks.readers import limits
from fusefield.tasks.readers.extras import import_codecs

NO_DATA_TAG = 42113
_GDAL_METADATA_TAG = 42112
_MASK = 4
_LERC = 34887


def is_mask(page: Any) -> bool:
    return bool(page.is_mask or page.photometric == _MASK)


def no_data_of(page: Any, path: Path) -> float | None:
    """None also for a value that no pixel can have."""
    text = _no_data_beside(path) or str(page.tags.valueof(NO_DATA_TAG, "")).strip()
    if not text:
        return None
    try:
        number = float(text.replace(",", "."))  # some programs follow the user's locale
    except ValueError:
        raise ValueError(f"its no-data value is {text!r}, which is not a number") from None
    if page.dtype.kind == "f":
        return number
    if not number.is_integer():
        return None
    with suppress(ValueError):
        number = int(text)  # a float lacks the last digits of 64 bits
    low = int(np.iinfo(page.dtype).min) if page.dtype.kind == "i" else 0
    return int(number) if 0 <= number - low < 2**page.bitspersample else None


def no_data_colour_of(page: Any) -> list[float] | None:
    """One value for each channel, which marks a pixel only if all of them match."""
    text = page.tags.valueof(_GDAL_METADATA_TAG, "")
    if "NODATA_VALUES" not in text:
        return None
    values = ElementTree.fromstring(text).findtext("Item[@name='NODATA_VALUES']", "").split()
    return list(map(float, values)) if len(values) == page.samplesperpixel else None


def mask_of(tiff: Any, path: Path, slices: Sequence[Any], shape: tuple[int, ...]) -> Array | None:
    """True where hidden, in the `shape` (slices, height, width). `slices` are their pages."""
    masks = [page for page in _pages(tiff) if is_mask(page) and not page.is_reduced]
    beside = path.with_name(f"{path.name}.msk")
    if not masks and beside.is_file():
        import tifffile

        with tifffile.TiffFile(beside) as other:
            return np.broadcast_to(_hidden(other.pages.first, shape[1:]), shape)
    if not masks:
        return None
    owners: Sequence[int] = range(len(masks))
    if len(masks) != shape[0]:  # then each belongs to the page before it
        if len(slices) != shape[0]:
            raise ValueError(f"it has {counted(len(masks), 'mask')} for {shape[0]} slices")
        before = {page.treeindex: i for i, page in enumerate(slices)}
        pictures = [page.treeindex for page in _pages(tiff) if _is_picture(page)]
        owners = [
            before.get(max((each for each in pictures if each < mask.treeindex), default=None), -1)
            for mask in masks
        ]
    hidden = np.zeros(shape, bool)
    for owner, mask in zip(owners, masks, strict=True):
        if owner >= 0:
            hidden[owner] |= _hidden(mask, shape[1:])
    return hidden


def restore_lerc_nans(values: Array, pages: Sequence[Any]) -> None:
    """LERC stores NaN as a mask within each tile, which tifffile drops."""
    first = pages[0].keyframe
    if first.compression != _LERC or values.dtype.kind != "f":
        return
    lerc_decode = import_codecs("LERC files").lerc_decode
    for planes, page in zip(values.reshape(-1, *first.shaped), pages, strict=True):
        file = page.parent.filehandle
        for tile, number in file.read_segments(page.dataoffsets, page.databytecounts):
            decoded, is_valid = lerc_decode(tile, masks=True) if tile else (None, None)
            if decoded is None or is_valid is None:
                continue
            _, (plane, depth, top, left, _), (_, height, width, _) = first.decode(None, number)
            part = planes[plane, depth, top : top + height, left : left + width]
            within = slice(None), slice(part.shape[0]), slice(part.shape[1])
            is_valid = is_valid.reshape(-1, height, width)
            if len(is_valid) > 1:  # channels with masks of their own are stored one after another
                part[...] = decoded[within].transpose(1, 2, 0)
            np.copyto(part, np.nan, where=~is_valid[within].transpose(1, 2, 0))


def _is_picture(page: Any) -> bool:
    return not (page.is_reduced or is_mask(page))


def _pages(tiff: Any) -> Iterator[Any]:
    for frame in tiff.pages:
        if not frame.is_virtual:
            page = frame.aspage()
            yield page
            yield from page.pages or ()


def _hidden(mask: Any, shape: tuple[int, ...]) -> Array:
    if mask.shape != shape:
        raise ValueError(f"its mask has the shape {mask.shape}, but its pixels have {shape}")
    limits.check_picture(mask.tilewidth, mask.tilelength)
    return np.asarray(mask.asarray() == 0)


def _no_data_beside(path: Path) -> str | None:
    beside = path.with_name(f"{path.name}.aux.xml")
    if not beside.is_file():
        return None
    try:
        bands = ElementTree.parse(beside).iterfind("PAMRasterBand/NoDataValue")
    except ElementTree.ParseError as error:
        raise ValueError(f"{beside.name}, which describes it, is damaged ({error})") from error
    texts = {text for band in bands if (text := (band.text or "").strip())}
    if len(texts) > 1:
        raise ValueError(f"{beside.name} gives its channels different no-data values")
    return texts.pop() if texts else None
