"""What runs an engine's programs: CUDA graphs on a GPU, or one step at a time on the host."""
