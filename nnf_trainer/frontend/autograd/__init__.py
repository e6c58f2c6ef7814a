"""What autograd would do with a traced function: its edges, hooks, saved tensors and checkpoints."""
