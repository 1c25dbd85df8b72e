"""Released constants that today's code has no use for."""

TOO_LONG = "a record is longer than 32,000,000 characters, so the rest of the file was not read"
