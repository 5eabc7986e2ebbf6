"""The wgmma family: a warp-specialised, persistent kernel for Hopper."""
