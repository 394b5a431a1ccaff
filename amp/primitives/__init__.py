"""What an op computes in both passes, on raw arrays, for both front ends. No tape and no policy."""
