"""Races against other libraries, behind `tilemma bench` and `tilemma demo`. Not a public interface."""
