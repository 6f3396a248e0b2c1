"""Leaving a model, its arguments and the process as they were."""
