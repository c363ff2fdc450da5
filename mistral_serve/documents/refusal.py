"""It imports nothing, so that the processes which read files start quickly."""


class Refused(Exception):
    """Why a file cannot be had or read. Only the caller knows which field held it."""
