"""The sequence family: 1-D layers in NCW that have one channel or few filters in a group."""
