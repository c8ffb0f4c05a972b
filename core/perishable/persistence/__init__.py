"""Saving and loading of an assessor's state, and erasure of subjects."""
