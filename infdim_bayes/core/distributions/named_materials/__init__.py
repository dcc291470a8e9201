"""What a `LevelSet` of named materials is made of: their shares, their Gaussian, and the map that mixes them."""
