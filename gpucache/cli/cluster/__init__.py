"""`gpucache cluster`, which an operator uses to run and change a fleet.

`command` lists the actions. `up` runs a fleet on this machine, `bundle` prepares one on others,
`membership` publishes and shows a fleet's snapshot, and `drain` empties one server of its leases.
"""
