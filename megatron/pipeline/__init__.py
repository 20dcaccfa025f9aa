"""Pipeline schedules as data.

`builders` list each rank's computation, `communication` adds the transfers, `executor` runs the
result over `transport`, and `simulator` runs it on paper.
"""
