"""Writing what PyTorch runs to the trace."""
