"""Small parts that all the other packages may use. They import only `errors` and each other.

- Time and threads: `threads` has the `Scheduler`, which the simulation replaces, and the thread
  pool. `deadline` carries one call's time limit and cancellation, by that scheduler's clock.
  `turns` shares lanes and buffers fairly between calls.
- What people write: `sizes` reads and prints sizes, `text_files` decodes small files and explains
  their mistakes, and `argtypes` checks the values of flags.
- The system: `files` replaces a file durably, and `linux` makes the calls that some Pythons lack.
- `attributes` defines the label and the expiry that travel with a block, and `packing` its
  packed form.
- `index` is a hash table for millions of names, with no Python object for each.
- `exports` lets a package offer a name without importing that name's module.
"""
