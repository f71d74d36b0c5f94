"""Optimizers that treat a leaf as a stack of matrices."""
