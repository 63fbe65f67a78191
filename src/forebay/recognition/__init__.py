"""What other libraries' errors mean. The engine and the built-in sinks read them by the same rules."""
