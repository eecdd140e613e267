"""What generated code needs in order to run: a compiler, entry points, threads and memory."""
