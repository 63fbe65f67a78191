"""Files and pipes, as `forebay pipe` reads them.

`content` turns a file's bytes into UTF-8 text, a parser from `formats` turns that into chunks of numbered
rows, and `feed` puts the chunks into the batcher. `stream` does this for a pipe, which can be read only once.

Regular files can be read again, so their progress is kept. `listing` finds them and `source` goes through
them. `paths` opens each and decides whether it may be loaded, with `rotation` to find what has become of a
log's earlier content. `loader` matches a file with its entry in `bookmarks`, and `reading` makes one pass
through it.
"""
