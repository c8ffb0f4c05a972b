"""Storage of observations: in memory, in SQL databases and in archive files."""
