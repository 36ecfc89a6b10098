"""Models as flat densities, the MCMC kernels, and `sample`."""
