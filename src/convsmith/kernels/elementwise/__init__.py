"""The pointwise, reduce and resample families, which run everything in a network but its convolutions."""
