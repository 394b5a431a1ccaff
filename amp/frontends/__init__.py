"""The front ends, and the small protocol that the rest of the toolkit is written against."""
