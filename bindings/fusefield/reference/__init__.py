"""The definition of every operation, in plain PyTorch, on any device and in any precision."""
