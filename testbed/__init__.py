"""The small models, pictures and documents that both the tests and the benchmarks run on."""
