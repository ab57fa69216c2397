"""The guard, which keeps off the data path.

A probe in each rank writes snapshots to a mailbox. A monitor on each node reads them and watches the processes from
outside. The guard keeps the clocks, the verdict turns all of it into a diagnosis, and the report words it.
"""
