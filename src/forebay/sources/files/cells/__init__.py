"""Gives the text cells of CSV their types.

`spellings` reads one number or date, `profile` gathers what the cells of a column have in common, and
`columns` decides from that, and from the destination's table, how each column is converted.
"""
