"""A disk in memory that forgets what was not synced, and fails on request."""

import errno
import posixpath

SECTOR = 64


class File:
    def __init__(self, data=b""):
        self.data = bytearray(data)
        self.durable = bytes(data)
        self.dirty = set()
        self.holder = None

    def store(self, offset, data):
        self.data += bytes(max(offset + len(data) - len(self.data), 0))
        self.data[offset : offset + len(data)] = data
        self.dirty.update(range(offset // SECTOR, (offset + len(data) - 1) // SECTOR + 1))

    def written(self, sectors):
        """What the platter would hold if these sectors, and the length, reached it."""
        data = bytearray(self.durable[: len(self.data)].ljust(len(self.data), b"\0"))
        for sector in sectors:
            span = slice(sector * SECTOR, (sector + 1) * SECTOR)
            data[span] = self.data[span]
        return bytes(data)

    def after_kill(self, twins):
        if self not in twins:
            twins[self] = twin = File(self.data)
            twin.durable, twin.dirty = self.durable, set(self.dirty)
        return twins[self]

    def after_power_cut(self, luck):
        if not luck():
            return File(self.durable)
        return File(self.written([sector for sector in sorted(self.dirty) if luck()]))


class Folder:
    def __init__(self, entries=()):
        self.entries = dict(entries)
        self.durable = dict(entries)

    def after_kill(self, twins):
        """`twins` keeps a node that has several names one node."""
        if self not in twins:
            twins[self] = twin = Folder({name: node.after_kill(twins) for name, node in self.entries.items()})
            twin.durable = {name: node.after_kill(twins) for name, node in self.durable.items()}
        return twins[self]

    def after_power_cut(self, luck):
        names = sorted({*self.entries, *self.durable})
        kept = {name: (self.entries if luck() else self.durable).get(name) for name in names}
        return Folder({name: node.after_power_cut(luck) for name, node in kept.items() if node})


class Map:
    def __init__(self, disk, file):
        self.disk, self.file = disk, file

    def __setitem__(self, span, data):
        start, stop, _ = span.indices(len(self.file.data))
        assert stop - start == len(data), "a store past the end of the map"
        half = len(data) // 2
        self.file.store(start, data[:half])
        self.disk.between_steps()
        self.file.store(start + half, data[half:])

    def close(self):
        self.file = None


class Lock:
    def __init__(self, file):
        self.file, file.holder = file, self
        self.identity = file

    def release(self):
        if self.file.holder is self:
            self.file.holder = None


class FakeDisk:
    """Stands in for `forebay.storage.disk.Disk`.

    Attributes:
        between_steps: Called before each change, and half-way through each write: a moment to crash at.
        fails: Given an operation's name, says whether it fails now.
        failed_syncs_revert: A failed sync drops its pages, as on Btrfs, where ext4 would call them clean.
    """

    def __init__(self, root=None):
        self.root = root or Folder()
        self.between_steps = lambda: None
        self.fails = lambda operation: False
        self.failed_syncs_revert = False

    def after_kill(self):
        return FakeDisk(self.root.after_kill({}))

    def after_power_cut(self, random):
        """Each unsynced name and sector has reached the platter, or not, by itself."""
        odds = random.choice([0, 0.5, 0.9])
        return FakeDisk(self.root.after_power_cut(lambda: random.random() < odds))

    def node(self, path):
        node = self.root
        for name in filter(None, path.split("/")):
            if name not in node.entries:
                raise FileNotFoundError(errno.ENOENT, "no such file", path)
            node = node.entries[name]
        return node

    def files(self, path=""):
        node = self.node(path)
        if isinstance(node, File):
            return [path]
        return [file for name in sorted(node.entries) for file in self.files(f"{path}/{name}")]

    def snapshot(self):
        """Equal for two disks that have the same names, contents and hard links."""
        found, first_names, todo = [], {}, [("", self.root)]
        for path, node in todo:
            if isinstance(node, File):
                found.append((path, first_names.setdefault(node, path), bytes(node.data)))
            else:
                found.append(path)
                todo += [(f"{path}/{name}", each) for name, each in sorted(node.entries.items())]
        return tuple(found)

    def _place(self, path):
        folder, name = posixpath.split(path)
        return self.node(folder).entries, name

    def _step(self, operation, number=errno.ENOSPC):
        self.between_steps()
        if self.fails(operation):
            raise OSError(number, f"{operation} failed")

    def make_private(self, path):
        entries, name = self._place(path)
        if name not in entries:
            self._step("mkdir")
            entries[name] = Folder()

    def check_private(self, path):
        self.node(path)

    def names(self, folder):
        return sorted(self.node(folder).entries)

    def time_and_size(self, path):
        return 0, len(self.node(path).data)

    def identity(self, path):
        return self.node(path)

    def read(self, path, start=0, stop=None):
        return bytes(self.node(path).data[start:stop])

    def create(self, path, data):
        self._step("create")
        entries, name = self._place(path)
        entries.setdefault(name, File()).data.clear()
        self.write(path, 0, data)

    def write(self, path, offset, data):
        file, half = self.node(path), len(data) // 2
        self.between_steps()
        file.store(offset, data[:half])
        self._step("write")  # a short write, then no space
        file.store(offset + half, data[half:])

    def allocate(self, path, size):
        self._step("create")
        entries, name = self._place(path)
        file = entries[name] = File()
        self._step("allocate")
        file.data += bytes(size)
        return Map(self, file)

    def grow(self, path, size):
        entries, name = self._place(path)
        if name not in entries or len(entries[name].data) < size:
            self._step("allocate")
            entries[name] = File(bytes(size))

    def rename(self, path, to):
        self._step("rename")
        node, (entries, name), (to_entries, to_name) = self.node(path), self._place(path), self._place(to)
        del entries[name]
        to_entries[to_name] = node

    def link(self, path, to):
        self._step("link")
        entries, name = self._place(to)
        if name in entries:
            raise FileExistsError(errno.EEXIST, "exists", to)
        entries[name] = self.node(path)

    def remove(self, path):
        self._step("remove", errno.EIO)
        try:
            entries, name = self._place(path)
        except FileNotFoundError:
            return
        entries.pop(name, None)

    def remove_folder(self, path):
        if self.node(path).entries:
            raise OSError(errno.ENOTEMPTY, "not empty", path)
        self.remove(path)

    def sync(self, path):
        node = self.node(path)
        try:
            self._step("sync", errno.EIO)
        except OSError:
            if isinstance(node, File) and path.endswith(".seg"):
                node.dirty.clear()
                if self.failed_syncs_revert:
                    node.data[:] = node.written([])
            raise
        if isinstance(node, Folder):
            node.durable = dict(node.entries)
        else:
            node.durable, node.dirty = node.written(node.dirty), set()

    def sync_ancestors(self, path):
        while path != "/":
            path = posixpath.dirname(path)
            self.sync(path)

    def lock(self, path):
        entries, name = self._place(path)
        if name not in entries:
            self._step("create")
            entries[name] = File()
        return None if entries[name].holder else Lock(entries[name])

    def is_locked(self, path):
        return path in self.files() and self.node(path).holder is not None
