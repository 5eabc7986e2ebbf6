"""Attention on Hopper, with TMA and wgmma."""
