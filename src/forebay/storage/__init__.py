"""What forebay keeps on disk: the spool and the dead letters. docs/formats.md specifies both."""
