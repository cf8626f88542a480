"""What the Trainer is made of: steps through autograd, ranks and checkpoints."""
