"""Turns the module that JAX hands over into what is analysed and run. See `pipeline`."""
