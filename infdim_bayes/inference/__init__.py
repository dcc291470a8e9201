"""Algorithms on a posterior. They see no mesh and no state."""
