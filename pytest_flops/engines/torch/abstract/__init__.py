"""Tensors without values, and what happens when a model needs their values after all."""
