"""The clients' holds on slots. `MemoryStore` runs each lease with these parts.

`lease` has the records and the table of a lease's states. `holders` has the clients, `credits`
bounds what they hold, and `writers` knows which keys their fills are about to store.
"""
