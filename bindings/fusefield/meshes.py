"""Meshes and oriented points: reading and writing them, and their signed distances."""

from fusefield.surfaces.mesh import Mesh
from fusefield.surfaces.solid import Solid
from fusefield.tasks.errors import TaskError
from fusefield.tasks.surface_target import read_solid
from fusefield.tasks.writers.meshes import write_mesh

__all__ = ["Mesh", "Solid", "TaskError", "read_solid", "write_mesh"]
