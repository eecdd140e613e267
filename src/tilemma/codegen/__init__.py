"""The three emitters (copy, mma and store) and the one reader of operands that they share."""
