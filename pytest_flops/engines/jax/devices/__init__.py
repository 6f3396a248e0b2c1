"""Making JAX's CPU devices pass for a TPU or a GPU, whose arrays take no memory."""
