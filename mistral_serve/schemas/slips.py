"""Which names are one slip of the fingers apart. Case and the marks between words do not count."""

import functools
from string import ascii_lowercase

SHORT = 5  # letters. One more, fewer or other makes another word of such a name, as `speed` is to `seed`.


def letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


def slips(name: str) -> list[str]:
    """As `letters`, with the name's own."""
    word = letters(name)
    cuts = [(word[:place], word[place:]) for place in range(len(word) + 1)]
    near = [word + "s", word.removesuffix("s"), word.replace("ies", "ys")]
    for letter in ("", *ascii_lowercase) if len(word) > SHORT else ():
        near += [start + letter + rest[replaced:] for start, rest in cuts for replaced in (0, 1)]
    return near + [start + rest[1::-1] + rest[2:] for start, rest in cuts]


@functools.cache
def names_by_slip(*names: str) -> dict[str, str]:
    """A table, since a body may hold half a million keys. It is kept, so give no names of a caller's."""
    return {slip: name for name in names for slip in slips(name)}
