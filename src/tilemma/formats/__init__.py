"""Element types, as data."""
