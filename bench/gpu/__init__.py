"""`make gpu`: checks and times the kernels and the loop on this machine's GPU, into one folder."""
