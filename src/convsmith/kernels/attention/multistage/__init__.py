"""Attention for every GPU, with mma.sync or with plain multiply-adds."""
