"""`gpucache status`: one server or a fleet, in words or as JSON.

`command` reads the flags and prints one server's report, with sections from `cold` and `tenants`.
`fleet` asks every shard, and prints a line for each and their sums. `watch` polls either and shows
rates. All three use `misses` to say why nothing hits.
"""
