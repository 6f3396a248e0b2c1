"""Shapes, costs and the module tree. Nothing here knows a framework or pytest."""
