"""Launches of the kernels for rays. Each takes the arguments of its reference, checked."""
