"""The launcher behind `pocketpod run`, which starts a script as one process or as several."""
