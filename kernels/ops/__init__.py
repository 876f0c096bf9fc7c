"""The `torch.library` ops: what they allocate, and their autograd rules."""
