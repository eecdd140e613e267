"""Element types and quantised formats, as data."""
