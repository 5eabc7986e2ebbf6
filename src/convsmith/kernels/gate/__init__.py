"""The two small linear layers of a squeeze-and-excitation gate, in one launch."""
