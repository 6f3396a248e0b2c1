"""The places where a count steps into PyTorch: the dispatcher, modules, kernels and readers."""
