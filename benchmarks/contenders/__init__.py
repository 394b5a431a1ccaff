"""One module per library. `prepare(case, **settings)` returns the function that is timed."""
