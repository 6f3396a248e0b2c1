"""Running a model on tracers, to get jaxprs in which each equation shows its owner."""
