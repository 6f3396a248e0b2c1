"""Errors, number formats and nested values, which every layer uses."""
