"""What results say of the materials of a level-set prior: their probabilities, areas and values."""
