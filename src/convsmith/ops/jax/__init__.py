"""Convolutions inside JAX's `jit`, `grad` and `vmap`. Only a call on a JAX tracer imports this."""
