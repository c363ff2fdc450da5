"""Measurements of speed, memory and quality. See docs/performance.md."""
