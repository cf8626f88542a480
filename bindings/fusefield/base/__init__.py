"""What every other part needs of tensors, files and PyTorch."""
