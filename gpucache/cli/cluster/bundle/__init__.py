"""`gpucache cluster bundle`, which writes a folder for each machine of a fleet. Main thread.

`hosts` reads the list of machines, `config` writes a machine's settings, and `command` puts them
together with its credentials. `install.sh` and `gpucache.service` go into every bundle as they are.
"""
