"""Every row of the seismograms' Jacobian, by reciprocity from one simulation for each source and each receiver."""
