"""Readers of meshes and tables, and the results folder."""
