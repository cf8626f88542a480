"""Models as ordinary PyTorch layers, and back."""
