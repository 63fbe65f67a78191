"""What forebay keeps on disk: the spool and the dead letters. docs/internals/formats.md specifies both.

`rate/` keeps the count that processes share with `Rate(shared=)`.
"""
