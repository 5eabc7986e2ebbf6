"""What every kernel may use: types, PTX wrappers, vectors, coordinates, PDL and mma.sync."""
