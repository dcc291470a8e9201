"""What inference works with: models, Gaussians, likelihoods and the posterior."""
