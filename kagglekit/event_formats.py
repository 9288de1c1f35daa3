"""The file formats of `write_events`. This module has no imports, so that `kagglekit --help` stays fast."""

# The formats with one file per recording, and what each appends to the recording's name.
FILE_NAME_SUFFIXES = {"raven": ".Table.1.selections.txt", "audacity": ".txt"}
EVENT_FORMATS = ("csv", *FILE_NAME_SUFFIXES)
