"""What makes two models one program, what was seen before, and why something compiles."""
