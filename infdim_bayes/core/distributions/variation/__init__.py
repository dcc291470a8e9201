"""The total variation as a term of a prior, and what a search needs to know of the Gaussian beside it."""
