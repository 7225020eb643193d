"""Fixed features of an input, in which a router tells tasks and classes apart.

Nothing here is learned, so no later task can change an earlier task's features. Random
numbers come from NumPy's legacy generator, whose stream never changes. Saved routes
depend on these definitions and constants: changing one needs a new format version.
"""
