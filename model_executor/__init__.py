"""Models, their kernels, and the runner that executes one scheduled step."""
