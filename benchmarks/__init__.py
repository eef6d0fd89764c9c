"""Speed and memory, each beside the cpu backend in the same run."""
