"""Convolutions that PyTorch differentiates or traces. It is imported when the first such call arrives."""
