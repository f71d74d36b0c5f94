"""One step, in order: validate, accumulate, take the global norm, update each leaf."""
