"""`matmul`: operand checks, the planner, and the loop nest around the three emitters."""
