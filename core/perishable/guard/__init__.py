"""Checks that an answer rests only on facts that still hold."""
