"""One module for each scenario, with a `run` that measures and prints its tables."""
