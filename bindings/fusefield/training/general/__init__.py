"""Training any module on a loss that is a function."""
