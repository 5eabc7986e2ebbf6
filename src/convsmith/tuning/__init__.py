"""Choosing a plan: by estimate, from a saved result, or by timing candidates."""
