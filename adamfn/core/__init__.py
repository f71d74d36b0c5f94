"""Holds only the name that pickled states of format 1 ask for."""
