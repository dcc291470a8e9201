"""The shape of the absorbing layer: the `sides` of the boundary, the `directions` out of them, and the `cells`."""
