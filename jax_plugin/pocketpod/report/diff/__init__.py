"""Compares the reports of two runs, for `pocketpod diff`. It needs no JAX.

`reading` turns each report into a `runs.Run`. `programs`, `lines` and `findings` find what is the
same in both, `steps` counts their steps, and `comparison` judges what has changed. `wording` puts
that into a `layout.Screen`, which `terminal` and `markdown` print. `data` gives all of it as JSON.
"""
