"""Kernels for the steps that join BatchNorm with a neighbouring layer."""
