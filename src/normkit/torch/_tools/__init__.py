"""The tools for whole models."""
