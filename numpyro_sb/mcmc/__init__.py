"""The sampler as pure JAX: the reference distribution q, the moves and the sweep."""
