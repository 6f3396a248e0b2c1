"""FLOP formulas, and the costs that users declare. Nothing here knows a framework."""
