"""Rewrites of a typed graph. Each keeps its outputs, up to rounding; graph/pipeline.py gives their order."""
