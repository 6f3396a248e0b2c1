"""Counts and changes as text, Markdown, JSON and HTML. Nothing here knows a framework."""
