"""What a reader sees in files that have no fixed pages. These modules run in worker processes, and in no other.

Each kind is a function from a file's bytes to sections, and to the files that it encloses. `unpack` follows those.
"""
