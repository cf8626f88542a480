"""Encodings on their own, and networks whose layers all run in one kernel."""
