"""Runs our CUDA kernels on the CPU, so that they can be tested and debugged without a GPU.

A kernel is compiled by g++, with include/prelude.h for CUDA's built-ins and a twin of each header
in include/fusefield/ptx. The runtime is as unforgiving as the hardware is allowed to be: see the
top of each file in runtime/. It does not check that global accesses stay within their tensor.

Of the matrix products, that in float32 runs as it is, on include/cute.h. Hopper's is replaced by
plain loops, for up to 64 columns in float16 and int8. A test that needs another is skipped.
"""

from emulator.device import EmulatedDevice

__all__ = ["EmulatedDevice"]
