"""Which shards a fleet has, which of them owns a key, and how an operator changes that.

- `snapshot.py` defines a snapshot, which lists the members of one epoch, and `snapshot_text.py`
  reads and writes it as TOML.
- `ownership_table.py` computes each slot's owner from a snapshot. Clients and shards all get the
  same table, so they need to share only the snapshot.
- `directory.py` is the interface of the place where the snapshot is published, and the thread that
  follows it. `file.py`, `etcd.py` and `kubernetes.py` implement it, and `opening.py` picks one by
  location. `url_options.py` reads a URL's options, and `kubernetes_api.py` reaches a cluster.
- `change.py` lists the steps that publish the next epoch. It does no I/O, so `ControlPlane` and the
  simulation both run it.
"""
