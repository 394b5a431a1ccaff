"""The launcher: it translates Paddle's flags into ranks, which torch elastic or mpiexec then supervises."""
