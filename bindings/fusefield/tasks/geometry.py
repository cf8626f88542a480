"""Where the cells of a raster lie in space and time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

Matrix = list[list[float]]

# DICOM and ITK count towards a patient's left and back, and NIfTI towards the right and front.
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_SCANNER = 1


@dataclass(frozen=True)
class Geometry:
    axes: str
    """A letter for each coordinate: XY, XYZ, XYT or XYZT."""
    affine: Matrix | None = None
    """From the numbers (x, y, z, 1) of a cell to the place of its centre."""
    unit: str | None = None
    seconds: float | None = None
    """From one frame to the next."""
    space: int = 0
    """NIfTI's code for the anatomical space of `affine`. With 0 that gives only the spacing."""
    qform: Matrix | None = None
    """A NIfTI file's other affine, which may lead to another space."""
    qform_space: int = 0

    @staticmethod
    def of_patient(axes: str, lps: ArrayLike, seconds: float | None) -> Geometry:
        affine = (_LPS_TO_RAS @ np.asarray(lps, np.float64)).tolist()
        steps = np.array(affine)[:3, :3]
        directions = steps / np.linalg.norm(steps, axis=0)
        # A qform cannot hold the shear of a tilted gantry.
        is_square = np.allclose(directions.T @ directions, np.eye(3), atol=1e-4)
        qform, code = (affine, _SCANNER) if is_square else (None, 0)
        return Geometry(axes, affine, "mm", seconds, _SCANNER, qform, code)

    @property
    def spacing(self) -> list[float]:
        """Along x, y and z."""
        return [float(each) for each in np.linalg.norm(self.matrix[:3, :3], axis=0)]

    @property
    def matrix(self) -> NDArray[np.float64]:
        return np.array(self.affine or np.eye(4), np.float64)

    def resampled(self, corner: Sequence[float], steps: Sequence[float]) -> Geometry:
        """Of cells that begin at `corner` and are `steps` long, both in the present cells."""
        change = np.eye(4)
        for axis, name in enumerate(self.axes.removesuffix("T")):
            i = "XYZ".index(name)
            step = steps[axis] or 1  # a slice without thickness
            change[i, i], change[i, 3] = step, corner[axis] + steps[axis] / 2 - 0.5
        affine, qform = (m and (np.array(m) @ change).tolist() for m in (self.affine, self.qform))
        seconds = self.seconds and self.seconds * (steps[-1] or 1)
        return replace(self, affine=affine, qform=qform, seconds=seconds)
