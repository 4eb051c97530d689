"""The segments of the host and of each GPU. It knows of slots, but not of what they hold.

`segments` has the records. `inventory` tracks each segment from its order to its destruction, and
`tier` decides which to order and which pool gets each. Every pool has an `eviction_queue`.
"""
