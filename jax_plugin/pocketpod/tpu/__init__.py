"""How a TPU differs from XLA:CPU."""
