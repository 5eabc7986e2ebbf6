"""The engine file. docs/engine-format.md describes its layout."""
