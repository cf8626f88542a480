"""Reads posed pictures, as `fusefield fit FOLDER` does."""

from fusefield.tasks.captures.reading import Capture, read_capture
from fusefield.tasks.errors import TaskError

__all__ = ["Capture", "TaskError", "read_capture"]
