"""Readers of images, arrays and tables. They never write to a source.

**Finding a source.** The name of a public dataset wins over a folder of that name, so
write ``./mnist`` for the folder. The test part of a folder is ``test``, or else
``val``, ``valid`` or ``validation``. That of an ``.npz`` file is ``x_test``, or else
``x_val``.

**PyTorch datasets** need no ``targets``, and their ``classes`` name their labels. Their
own transforms may run only once, so leave out ``Normalize``, and use ``augment`` or
``train_transform`` for random ones.

**Read as usual:**

- JPEG, JPEG 2000, PNG, BMP, GIF, TIFF, WebP and PPM files, with or without a suffix, in
  grey, palette or CMYK, of mixed sizes, and with EXIF rotation. Transparent images are
  laid over white.
- Names in any case and with spaces or accents, one folder around everything, and
  subfolders inside a class. Hidden files, ``__MACOSX``, ``Thumbs.db`` and text files
  are ignored.
- Arrays with channels first or last, of integers or of floats in [0, 1]. Labels may be
  names, have the shape (N, 1), or start anywhere.
- 16-bit grey files and wide integers. The largest value in the source sets one
  ``bit_depth``, from 8 to 16, for all its images.
- Tables with semicolons, a title above the header, or empty rows. JSON as lines, as an
  array of objects, or as pandas writes it. Of a workbook, the one visible sheet that
  holds a table, with each formula's saved result.
- Labels stay as typed, but ``2.0`` is ``2`` beside plain whole numbers, and in a model,
  a domain or ``classes`` that has ``2``. A list of one label is that label.
- A listed image's path starts at the table's folder, or else at one beside it:
  ``images``, ``img``, ``photos``, or the table's ``NAME``, ``NAME_images`` or
  ``images/NAME``. Its suffix may be left off.

**Reported** as a warning and in ``benchmark.info.notes``:

- What was not used: images outside the class folders, a ``val`` beside a ``test``,
  further arrays, files of unknown formats, and broken links. A folder that several
  links lead to is read once.
- Exact copies of an image or a text. Except in public datasets, they are kept on one
  side of each split that we make. Copies that were compressed or cropped again are not
  found.
- Test samples that are also training samples.
- A class that one split or domain lacks. It keeps its id.
- Class folders that all have the same subfolders, which may really be splits or
  domains, and labels that differ only as ``Spam`` and ``spam.`` do. A source that
  is added to a task with ``spam`` has its ``Spam`` read as that class.
- Images that are nearly black, and files with several frames, of which the first is
  read.

**Refused:** a pickled ``.npz`` file, floats outside [0, 1], one-hot class labels, and a
column of measurements or of several labels in a cell. Unreadable or missing images,
images past the limit, and rows without an input or a label are all named in one error,
unless you give ``skip_unreadable=True``. ``N/A``, ``NaN``, ``null`` and ``?`` mark a
missing label, as does ``inf`` among numbers. ``None`` is a class.

**The cache** holds each source as a memory-mapped file, with a byte for each value of
an input. All limits, seeds and splits share it, so the first run decodes the whole
source even under a limit. Changed files, another size or other ``classes`` decode it
again, and a damaged cache file is rebuilt. PyTorch datasets are read on every call.
Masks, and streams that permute, invert or turn MNIST, are always cached.
"""
