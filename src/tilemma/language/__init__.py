"""`@kernel`: a small subset of Python, with tiles, compiled onto the three emitters or interpreted."""
