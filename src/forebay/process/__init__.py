"""Everything that knows how a process ends or forks, or which server runs it.

`registry` holds the running engines and drains them together. `exit` and `signals` say when, with help for
particular servers from the modules named after them. `host` is what an engine calls. Nothing here imports
the engine, and this is the only package that may patch another library.
"""
