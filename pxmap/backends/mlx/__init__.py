"""MLX. `backend.py` has the `Backend`, and the other modules are its parts."""
