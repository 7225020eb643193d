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
- Tables with semicolons, a title above the header, empty rows, or ``1.0`` for class 1.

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
  domains, and labels that differ only as ``Spam`` and ``spam.`` do.
- Images that are nearly black, and files with several frames, of which the first is
  read.

**Refused:** a pickled ``.npz`` file, floats outside [0, 1], and one-hot class labels.
Unreadable images, images of more than 80 million pixels, and rows without a text or a
label are all named in one error, unless you give ``skip_unreadable=True``.

**The cache** holds each source as a memory-mapped file, with a byte for each value of
an input. All limits, seeds and splits share it, so the first run decodes the whole
source even under a limit. Changed files, another size or other ``classes`` decode it
again, and a damaged cache file is rebuilt. PyTorch datasets are read on every call.
Masks, and streams that permute, invert or turn MNIST, are always cached.
"""
