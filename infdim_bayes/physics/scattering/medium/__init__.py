"""Scattering by a medium whose permittivity is a field."""
