"""The function transforms, and the gradients that they turn into communication."""
