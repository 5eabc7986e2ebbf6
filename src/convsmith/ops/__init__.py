"""The public operators: check the arguments, then execute."""
