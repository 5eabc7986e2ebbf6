"""The filter family: image filters, and convolutions with one channel to a group, plane by plane."""
