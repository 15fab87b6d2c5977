"""CUDA C++ sources, compiled at run time by `scratchnet.backends.cuda`."""
