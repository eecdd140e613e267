"""The instruction sets, one module each. Nothing outside this package names an instruction."""
