"""Spectral elements and leapfrog steps for waves in solids and water, with their derivatives in the medium."""
