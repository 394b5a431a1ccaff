"""What a pair of runs shows: overflow, underflow and lost precision, each with its cure."""
