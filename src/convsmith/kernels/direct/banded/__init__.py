"""The banded family: tensor cores for depthwise layers with wide filters."""
