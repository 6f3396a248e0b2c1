"""Sharded and replicated models, and the collectives between their ranks."""
