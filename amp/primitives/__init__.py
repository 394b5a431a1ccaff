"""What an op computes in both passes, on raw arrays, for every front end. No tape and no policy."""
