"""What `Model` needs to be safe in a host program: checks of its arguments, and one caller at a time."""
