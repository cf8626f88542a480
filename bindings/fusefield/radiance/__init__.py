"""Radiance fields: cameras, posed pictures, and a model that is built from the public parts."""

from fusefield.radiance.cameras import Cameras
from fusefield.radiance.field import RadianceField
from fusefield.radiance.scores import ssim
from fusefield.radiance.views import Views

__all__ = ["Cameras", "RadianceField", "Views", "ssim"]
