"""Fused attention. The scores stay in registers, and the softmax is computed online, one tile of keys at a time."""
