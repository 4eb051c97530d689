"""`gpucache size`, which says what a model's KV takes, from the model's config alone.

`model_config` finds and reads the config, with the defaults that `families` has for each kind of
model that is known. `layers` works out what each layer caches, and `prefill` estimates the work
that a hit saves. `command` prints what follows for a memory and a link.
"""
