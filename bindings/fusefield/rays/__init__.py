"""Sampling along rays, and volume rendering, with the names and arguments of nerfacc 0.5.

Samples come in one of two layouts. Batched, they have the shape (n_rays, n_samples). Flattened,
each ray's samples follow the last ray's in one dimension, and either `ray_indices` names the ray of
each sample, or `packed_info` (n_rays, 2) gives each ray's first sample and count.
`Samples` are flattened ones of a fixed shape, for steps that a Trainer can capture.
"""

from fusefield.rays.data_specs import RayIntervals, RaySamples
from fusefield.rays.estimators.occ_grid import OccGridEstimator
from fusefield.rays.estimators.prop_net import PropNetEstimator
from fusefield.rays.grid import ray_aabb_intersect, traverse_grids
from fusefield.rays.losses import distortion
from fusefield.rays.pack import pack_info
from fusefield.rays.pdf import importance_sampling, searchsorted
from fusefield.rays.samples import Samples, composite, visible
from fusefield.rays.scan import exclusive_prod, exclusive_sum, inclusive_prod, inclusive_sum
from fusefield.rays.volrend import (
    accumulate_along_rays,
    render_transmittance_from_alpha,
    render_transmittance_from_density,
    render_visibility_from_alpha,
    render_visibility_from_density,
    render_weight_from_alpha,
    render_weight_from_density,
    rendering,
)

__all__ = [
    "OccGridEstimator",
    "PropNetEstimator",
    "RayIntervals",
    "RaySamples",
    "Samples",
    "accumulate_along_rays",
    "composite",
    "distortion",
    "exclusive_prod",
    "exclusive_sum",
    "importance_sampling",
    "inclusive_prod",
    "inclusive_sum",
    "pack_info",
    "ray_aabb_intersect",
    "render_transmittance_from_alpha",
    "render_transmittance_from_density",
    "render_visibility_from_alpha",
    "render_visibility_from_density",
    "render_weight_from_alpha",
    "render_weight_from_density",
    "rendering",
    "searchsorted",
    "traverse_grids",
    "visible",
]
