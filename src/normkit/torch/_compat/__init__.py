"""Where normkit goes past PyTorch's public interface: `private.py` reads, and `patches.py` changes.

`language.py` has what depends on Python's version.
"""
