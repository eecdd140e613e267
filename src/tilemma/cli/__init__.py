"""The `tilemma` command."""

from tilemma.cli.app import main

__all__ = ["main"]
