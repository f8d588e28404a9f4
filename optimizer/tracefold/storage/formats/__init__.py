"""The formats of files that hold named arrays, one module for each."""
