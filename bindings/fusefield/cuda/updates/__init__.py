"""The launches from a loss to new parameters: losses, sums of gradients, and optimizers."""
