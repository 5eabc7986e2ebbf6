"""Winograd's minimal filtering, for 3x3 layers in float32."""
