"""Baseline files: their entries, formats, storage, merge conflicts and pruning."""
