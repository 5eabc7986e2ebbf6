"""What a device runs, as plain data: launches on numbered buffers. A device binds it and knows no kernel family."""
