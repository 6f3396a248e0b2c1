"""Running a model on tracers, and marking its jaxpr with what only Python knows."""
