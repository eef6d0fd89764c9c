"""Every private JAX import, every hook into JAX, and every difference between its versions."""

# This may activate pocketpod, which needs the modules here, so none of them must have begun yet.
import jax  # noqa: F401
