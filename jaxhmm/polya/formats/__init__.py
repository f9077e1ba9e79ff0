"""The files of genomics: sequences, intervals, annotations and tracks."""
