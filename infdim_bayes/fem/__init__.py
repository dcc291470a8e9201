"""Priors, models and sensors on DOLFINx meshes."""
