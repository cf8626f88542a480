"""MetaImage and NRRD, through SimpleITK."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from fusefield.tasks.data import MAX_AXES, Raster
from fusefield.tasks.geometry import Geometry
from fusefield.tasks.readers import limits
from fusefield.tasks.readers.arrays import as_numbers, check_channels
from fusefield.tasks.readers.extras import import_simpleitk


def read_itk(path: Path) -> Raster:
    sitk = import_simpleitk()
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.SetImageIO("NrrdImageIO" if path.suffix.lower()[1] == "n" else "MetaImageIO")
    try:
        reader.ReadImageInformation()
        size, n_channels = reader.GetSize(), reader.GetNumberOfComponents()
        if not 2 <= len(size) <= MAX_AXES:
            raise ValueError(f"it has the size {size}, but must have 2 to {MAX_AXES} axes")
        check_channels((*size, n_channels), n_channels)
        itemsize = sitk.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
        # A header may name any file for its values, so no size of a file vouches for them.
        limits.check_frames(size[:-1], size[-1], n_channels, 2 * itemsize)  # NumPy gets a copy
        values = sitk.GetArrayFromImage(reader.Execute())
    except RuntimeError as error:
        cause = re.sub(r"(?s).*(ERROR:|\(0x\w+\):)\s*", "", str(error))
        raise ValueError(
            f"its header cannot be used, or its values are absent or incomplete ({cause})"
        ) from error
    values = as_numbers(values, "voxels").reshape(*size[::-1], n_channels)
    return Raster(values, ".nii.gz", geometry=_geometry(reader))


def _geometry(reader: Any) -> Geometry:
    spacing, n_axes = reader.GetSpacing(), reader.GetDimension()
    affine, n = np.eye(4), min(n_axes, 3)
    affine[:n, :n] = (np.reshape(reader.GetDirection(), (n_axes, n_axes)) * spacing)[:n, :n]
    affine[:n, 3] = reader.GetOrigin()[:n]
    return Geometry.of_patient("XYZT"[:n_axes], affine, spacing[3] if n_axes > 3 else None)
