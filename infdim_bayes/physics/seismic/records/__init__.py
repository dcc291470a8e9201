"""What is done to simulated traces to compare them with field records."""
