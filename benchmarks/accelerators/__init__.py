"""The parts of `compile_check.py` and `first_half_hour.py`."""
