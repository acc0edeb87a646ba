"""What every Numba kernel is built with: compiling, caching, vectors and threads."""
