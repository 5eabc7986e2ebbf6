"""The depthwise family: groups so narrow that one thread can own them."""
