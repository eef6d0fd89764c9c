"""Every private JAX import, every hook into JAX, and every difference between its versions."""
