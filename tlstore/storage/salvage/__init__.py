"""Reading a damaged file below SQL, which stops at the first bad page."""
