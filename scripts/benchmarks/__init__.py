"""The parts of scripts/bench. Invariant: a figure is printed only if its run was valid."""
