"""int8: weights of 8 bits, and integer arithmetic where the tolerance allows."""
