"""What a call is, for NumPy arrays and PyTorch tensors alike. Start at `call.py`."""
