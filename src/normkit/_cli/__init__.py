"""The command line. Each command imports PyTorch only when it runs."""
