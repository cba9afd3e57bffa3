"""The operating system, as Outlast needs it: files, processes, retries and logs."""
