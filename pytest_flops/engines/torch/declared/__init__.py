"""Calls whose cost the user has declared."""
