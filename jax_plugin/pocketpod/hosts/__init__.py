"""A process's part in a job of several that share one pod. Here each is called a host."""
