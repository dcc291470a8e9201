"""What the entries of a table say beyond plain numbers: dates, detection limits and units."""
