"""Two pointwise layers on Hopper, with TMA and wgmma."""
