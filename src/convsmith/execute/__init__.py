"""Problem -> something to call. The one place that picks the CPU, the emulator or a GPU."""
