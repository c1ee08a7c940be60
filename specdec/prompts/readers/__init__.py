"""Find the files of a prompt source, and read each file format as rows."""
