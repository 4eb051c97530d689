"""Finds a row of some columns by its name. Trio thread.

The hash table is one array, so that a batch of names costs a few NumPy calls and no Python object.
A bucket is one cache line of entries, each a name's hash and its row; the name itself is in the
row, and is always compared. The table grows a few buckets at a time (linear hashing), so that no
request waits for it to be rebuilt. The few names that find their bucket full are kept in a dict.
"""

import secrets

import numpy as np
from numpy.typing import NDArray

_WAYS = 8
_ROW_BITS = 26  # An entry is a hash, with the row plus one in these low bits. 0 is no entry.
_ROW_MASK = (1 << _ROW_BITS) - 1
_FIRST_BUCKETS = 4096
_NAMES_PER_BUCKET = 1.5
_OVERFLOW_MASK = (1 << 16) - 1

Hashes = NDArray[np.int64]
Rows = NDArray[np.int64]
Names = NDArray[np.void]

NO_ROWS: Rows = np.empty(0, np.int64)


class Index:
    """The row of each committed block, or of each location. It is used on the trio thread.

    `names` is the rows' column of names, which `add` writes. The table has a place for every row,
    so adding never fails. It never shrinks.
    """

    def __init__(self, names: Names) -> None:
        assert len(names) < _ROW_MASK
        self._names = names
        self._count = 0
        most_buckets = max(_FIRST_BUCKETS, int(len(names) / _NAMES_PER_BUCKET))
        # The kernel gives the table memory only as its buckets come into use.
        self._table = np.zeros((most_buckets, _WAYS), np.int64)
        self._buckets = _FIRST_BUCKETS
        # The factors are secret, so that no client can choose keys that share a bucket.
        self._factors = np.frombuffer(secrets.token_bytes(2 * names.itemsize), np.int64)
        self._overflow: dict[bytes, int] = {}
        self._overflow_by_hash = np.zeros(_OVERFLOW_MASK + 1, np.int32)

    def __len__(self) -> int:
        return self._count

    def find(self, names: Names) -> Rows:
        """The row of each name, or -1."""
        return self._find(names, self._hashes(names))

    def add(self, names: Names, rows: Rows) -> Rows:
        """Enter the names that are new, in distinct rows. Returns the row that each now has."""
        hashes = self._hashes(names)
        found = self._find(names, hashes)
        # NumPy keeps the last write to a place, so reversing lets the first of equal names win.
        new = (found < 0).nonzero()[0][::-1]
        self._names[rows[new]] = names[new]
        self._grow(self._count + len(new))
        while len(new):
            entered = self._enter(hashes[new], rows[new])
            found[new[entered]] = rows[new[entered]]
            self._count += int(np.count_nonzero(entered))
            if len(new := new[~entered]):
                # A name that was not entered may have lost to an equal one in the same batch.
                found[new] = self._find(names[new], hashes[new])
                new = new[found[new] < 0]
        return found

    def remove(self, rows: Rows) -> None:
        """The rows must be distinct, and all in the index."""
        hashes = self._hashes(self._names.take(rows))
        buckets, entries = self._bucket_of(hashes), hashes << _ROW_BITS | rows + 1
        which, ways = _true_places(self._table.take(buckets, axis=0) == entries[:, None])
        self._table[buckets[which], ways] = 0
        self._count -= len(rows)
        if len(which) < len(rows):
            for at in np.delete(np.arange(len(rows)), which):
                del self._overflow[self._names[rows[at]].tobytes()]
                self._overflow_by_hash[hashes[at] & _OVERFLOW_MASK] -= 1

    def _hashes(self, names: Names) -> Hashes:
        """Multiply-shift: the top bits of a sum of words, each times its own random factor."""
        words = np.ascontiguousarray(names).view(np.uint32).reshape(-1, len(self._factors))
        hashes: Hashes = words.astype(np.int64).dot(self._factors) >> _ROW_BITS
        return hashes

    def _bucket_of(self, hashes: Hashes) -> Rows:
        """Linear hashing uses one more bit of the hash if the bucket that it names exists yet."""
        half = 1 << self._buckets.bit_length() - 1
        buckets = hashes & 2 * half - 1
        return buckets - half * (buckets >= self._buckets)

    def _find(self, names: Names, hashes: Hashes) -> Rows:
        entries = self._table.take(self._bucket_of(hashes), axis=0)
        which, ways = _true_places(entries >> _ROW_BITS == hashes[:, None])
        rows = (entries[which, ways] & _ROW_MASK) - 1
        same = (self._names.take(rows) == names.take(which)) & (rows >= 0)
        found = np.full(len(names), -1)
        found[which[same]] = rows[same]
        if self._overflow:
            for at in self._overflow_by_hash.take(hashes & _OVERFLOW_MASK).nonzero()[0].tolist():
                found[at] = self._overflow.get(names[at].tobytes(), found[at])
        return found

    def _enter(self, hashes: Hashes, rows: Rows) -> NDArray[np.bool_]:
        """Returns which were entered. Of those with one place or one name, only the last is."""
        buckets, entries = self._bucket_of(hashes), hashes << _ROW_BITS | rows + 1
        ways = (self._table.take(buckets, axis=0) == 0).argmax(axis=1)
        fits = self._table[buckets, ways] == 0
        self._table[buckets[fits], ways[fits]] = entries[fits]
        entered: NDArray[np.bool_] = self._table[buckets, ways] == entries
        for at in (~fits).nonzero()[0][::-1].tolist():
            row = int(rows[at])
            if self._overflow.setdefault(self._names[row].tobytes(), row) == row:
                self._overflow_by_hash[hashes[at] & _OVERFLOW_MASK] += 1
                entered[at] = True
        return entered

    def _grow(self, count: int) -> None:
        """Each new bucket takes from one old one the entries whose next bit is set."""
        wanted = min(int(count / _NAMES_PER_BUCKET), len(self._table))
        while self._buckets < wanted:
            half = 1 << self._buckets.bit_length() - 1
            end = min(wanted, 2 * half)
            old = self._table[self._buckets - half : end - half]
            moving = old >> _ROW_BITS & half != 0
            self._table[self._buckets : end] = old * moving
            old[moving] = 0
            self._buckets = end


class RowStack:
    """A stack of rows in one growing array. Its owner uses it on the trio thread."""

    def __init__(self) -> None:
        self._rows = NO_ROWS
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def push(self, rows: Rows) -> None:
        end = self._count + len(rows)
        if end > len(self._rows):
            self._rows = np.resize(self._rows[: self._count], max(end, 2 * self._count))
        self._rows[self._count : end] = rows
        self._count = end

    def top(self, most: int) -> Rows:
        return self._rows[max(0, self._count - most) : self._count]

    def pop(self, most: int) -> Rows:
        start = max(0, self._count - most)
        rows, self._count = self._rows[start : self._count].copy(), start
        return rows


def _true_places(flags: NDArray[np.bool_]) -> tuple[Rows, Rows]:
    """The same as `flags.nonzero()`, which is several times slower in two dimensions."""
    places = flags.ravel().nonzero()[0]
    return places // _WAYS, places & _WAYS - 1
