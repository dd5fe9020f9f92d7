"""Triton kernels."""


def available(device: object) -> bool:
    return False
