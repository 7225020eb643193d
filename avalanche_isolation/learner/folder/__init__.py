"""The files of a model folder.

- ``model.json`` has the format's version, which is 3, the base's name, revision and
  hash, the preprocessing, and each task's class names.
- ``tasks/NAME.ID.safetensors`` has a task's head, route and any mask.
- ``tasks/NAME.ID.samples.safetensors`` has its statistics, and a fingerprint and the
  class of each sample. Predicting does not read it.
- ``network-ID.safetensors`` has all tasks, if they share weights.
- ``base/`` is a copy of a base that came from a folder, and ``base.safetensors`` has
  any weights that a base's files lack.

A folder of version 1 goes on learning, and keeps its way of reading inputs: 128 tokens,
transformers' own pooling, and a central crop. An old task keeps its subnetworks and
gains one that grows. Learning it with ``--replace`` makes it editable.
"""
