"""Capturing whole steps in CUDA graphs, and knowing when one may be replayed."""
