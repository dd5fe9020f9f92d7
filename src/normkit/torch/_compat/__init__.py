"""Where normkit goes past PyTorch's public interface: `private.py` reads, and `patches.py` changes."""
