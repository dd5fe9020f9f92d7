"""The kernels. Sizes are arguments, never compile-time constants, so new sizes compile nothing."""
