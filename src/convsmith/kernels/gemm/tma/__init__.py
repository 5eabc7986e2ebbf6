"""Tensor maps, TMA loads and the mbarrier pipeline. Nothing here depends on the MMA instruction."""
