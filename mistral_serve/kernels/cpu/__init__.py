"""Kernels for a CPU: C, compiled at the first start, and the Python that calls it."""
