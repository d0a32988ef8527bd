"""Jobs over files: reads requests, and writes answers so that a job can be resumed."""
