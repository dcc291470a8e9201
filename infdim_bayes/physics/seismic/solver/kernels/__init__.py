"""The compiled loops of the time steps: derivatives in the cells, fluxes at their points, and moves of the nodes."""
