"""Python functions, such as NumPy or compiled likelihoods, as parts of a JAX density."""
