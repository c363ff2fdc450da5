"""`mistral-serve eval`: a job's OUTPUT beside known answers. No model is loaded. Begin at `evaluate.py`."""
