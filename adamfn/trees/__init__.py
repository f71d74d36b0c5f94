"""Reading users' trees: leaves, paths, masks, row gradients, and where arrays live."""
