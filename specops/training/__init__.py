"""What `specops train` runs: a run that resumes, whatever the kind of drafter, and the DSpark kind."""
