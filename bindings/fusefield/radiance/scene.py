"""The "scene" section: where a radiance field lies, and how finely rays sample it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from fusefield.config.section import Section, as_number

MAX_AABB_SCALE = 128


@dataclass(frozen=True)
class Scene:
    centre: tuple[float, ...]
    side: float
    """Of the inner cube, which has the finest detail. The field's unit of length."""
    aabb_scale: int
    backdrop: tuple[float, ...] | None
    steps_across: int
    occupancy_resolution: int
    near: float
    distortion_loss: float
    high_dynamic_range: bool

    @property
    def n_levels(self) -> int:
        return 1 + math.ceil(math.log2(self.aabb_scale))


def parse_scene(config: Any) -> Scene:
    section = Section(config, "scene")
    scene = Scene(
        centre=_triple(section, config, "centre") or (0, 0, 0),
        side=section.real("side", 3, above=0),
        aabb_scale=section.integer("aabb_scale", 1, 1, MAX_AABB_SCALE),
        backdrop=_triple(section, config, "backdrop"),
        steps_across=section.integer("steps_across", 512, 4, 2**14),
        occupancy_resolution=section.integer("occupancy_resolution", 128, 1, 512),
        near=section.real("near", 0.05, minimum=0),
        distortion_loss=section.real("distortion_loss", 0, minimum=0),
        high_dynamic_range=section.flag("high_dynamic_range", False),
    )
    section.warn_about_unknown_keys()
    return scene


def _triple(section: Section, config: Any, key: str) -> tuple[float, ...] | None:
    """Not through the section, which would round a map's coordinates to float32."""
    given = config[key] if key in section else False
    if given is False:
        return None
    numbers = [as_number(each) for each in given] if isinstance(given, list | tuple) else []
    finite = tuple(float(n) for n in numbers if n is not None and math.isfinite(n))
    if not len(finite) == len(numbers) == 3:
        raise section.error(key, "be a list of 3 finite numbers")
    return finite
