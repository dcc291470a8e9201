"""Moving the rows of distributed tables between ranks, without any rank holding a whole table."""
