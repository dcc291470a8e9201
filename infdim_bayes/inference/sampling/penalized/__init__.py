"""What samplers need for a prior with a total variation: a Gaussian near it, its draws and its normaliser."""
