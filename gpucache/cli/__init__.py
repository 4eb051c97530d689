"""The `gpucache` and `gpucache-server` commands. Only their flags and output are public.

`server` is the entry of `gpucache-server`. `main` is that of `gpucache`, and imports only the file
or folder of the command that was named:

- `status` and `doctor` look at a server or a fleet.
- `cluster`, `credentials` with `revoke`, `flush`, `cold`, `suspend` and `resume` change one.
- `kubernetes` has what the Helm chart's pods run.
- `demo`, `bench`, `replay` and `engine_spike` try gpucache on a model, a machine or a trace.
- `size` reads a model's config.

The commands share three modules: `arguments` has the common flags and turns an error into one line,
`operating` connects to a server or a fleet, and `screen` prints what clients have named. Every
command runs on the main thread.
"""
