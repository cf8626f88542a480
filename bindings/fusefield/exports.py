"""Loads the fields that `fusefield export` writes."""

from fusefield.tasks.exporting.fields import load_field

__all__ = ["load_field"]
