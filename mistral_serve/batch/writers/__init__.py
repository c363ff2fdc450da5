"""OUTPUT: the input's rows, each with the cells that the job adds."""
