"""Every private JAX import, every hook into JAX, and every difference between its versions."""

# JAX is imported first, since that may activate pocketpod, which imports the modules here.
import jax  # noqa: F401
