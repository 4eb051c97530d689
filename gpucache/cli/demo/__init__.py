"""`gpucache demo`, in which one process computes a prompt's KV and a second one restores it.

`command` runs in the parent, which starts the server and both engine processes and never imports
torch. `engine` has the steps that those processes run, and each returns an `outcome.Outcome`.
"""
