"""Gives the text cells of CSV their types, by the rule of `forebay.values`.

| module | job |
|---|---|
| `columns` | matches headers to the destination's columns, and chooses a conversion for each |
| `profile` | gathers what the cells of one column have in common, before the file is loaded |
| `convert` | converts the cells of a declared column, and of a column whose cells choose its type |
| `reading` | what cells mean when no column says, and short cuts for their usual spellings |
"""
