"""What `init` learns about a table: its header, the contents of each column, its clock and its entities."""
