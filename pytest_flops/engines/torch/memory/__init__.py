"""The memory behind tensors, which becomes the blocks of the trace."""
