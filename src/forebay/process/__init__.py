"""Everything that knows how a process ends or forks, or which server runs it."""
