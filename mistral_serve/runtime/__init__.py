"""The process and its machine: the log, the memory, the device, and the threads that callers share."""
