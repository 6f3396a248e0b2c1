"""Budgets, baselines, and the rules that hold a count against them. Nothing here knows pytest."""
