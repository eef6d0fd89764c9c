"""Records a run, and presents it for a terminal, a browser and JSON."""
