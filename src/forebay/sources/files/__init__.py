"""JSON Lines from files and pipes, as `forebay pipe` reads them.

Bytes are checked once (`formats`), cut into numbered lines (`lines`), decoded (`decode`) and put (`feed`).
They come from a pipe (`stream`) or from a file (`file`, `reading`, `rotation`), whose progress is kept
in `bookmarks`.
"""
