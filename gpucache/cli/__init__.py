"""The `gpucache` and `gpucache-server` commands. Only their flags and output are public.

`main` finds the command that was named, and imports only its file or folder. `server` is the entry
of `gpucache-server`. The commands share three modules: `arguments` has the common flags and turns
an error into one line, `operating` connects to a server or a fleet, and `screen` prints what
clients have named. Every command runs on the main thread.
"""
