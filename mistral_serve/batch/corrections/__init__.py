"""What a person types into OUTPUT outlasts every rerun. `keeper.py` is the whole story; begin there."""
