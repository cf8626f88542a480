"""The parts of a module: its initial values, views of its parameters, and conversions."""
