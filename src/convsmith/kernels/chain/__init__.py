"""The chain family: pointwise and depthwise layers in one kernel, with what passes between them kept in registers."""
