"""What users call: one module for each command or class. All of them drive the one `Compiler`."""
