"""What passes need to know about graphs, and the means to build and edit them."""
