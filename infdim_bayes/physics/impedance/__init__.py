"""Electrical impedance tomography, by the complete electrode model."""
