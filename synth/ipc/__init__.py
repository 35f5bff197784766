"""Remote procedure calls to a supervised subprocess."""
