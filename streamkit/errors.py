"""The exceptions streamkit raises. Each message names the file, the fault and the next step."""


class StreamkitError(Exception):
    """The base of every error that streamkit raises about data, storage or memory.

    Example::

        try:
            data = sk.ImageDataset("photos.zip")
        except sk.StreamkitError as error:
            print(error)
    """


class SourceError(StreamkitError):
    """A folder, archive or URL cannot be opened, or is of a kind that is not supported.

    Example: ``sk.open("missing.zip")``.
    """


class SampleError(StreamkitError):
    """One file is bad. This is the only error that ``on_error="skip"`` passes over.

    Example: reading a JPEG that was cut short.
    """


class StorageError(StreamkitError):
    """The disk, mount or network failed. The data itself may be fine.

    Example: a Drive mount that drops in the middle of an epoch.
    """


class LabelError(StreamkitError):
    """Labels are missing or ambiguous, or do not match the files.

    Example: a table row whose id names no file.
    """


class DownloadError(StreamkitError):
    """A download could not be completed or verified.

    Example: a host that answers with a quota page in place of the file.
    """


class MemoryBudgetError(StreamkitError):
    """Something does not fit in RAM.

    Example: a loop that leaks under ``sk.guard()``.
    """
