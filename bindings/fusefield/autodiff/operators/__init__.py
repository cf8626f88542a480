"""The modules as registered operators, for torch.compile and torch.export.

Eager calls do not come here: an operator costs several times as much as an `autograd.Function`.
"""
