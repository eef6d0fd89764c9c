"""The code that runs in each process of a multi-process job. Such a process is called a host."""
