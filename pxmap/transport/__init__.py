"""Moving flat host buffers between ranks. Importing `world` starts MPI."""
