"""Kernels inside autograd: as functions for eager calls, and as operators for compiled ones."""
