"""The same command on every node forms a Ray cluster for one job. Node 0 is its head, and drives the job."""
