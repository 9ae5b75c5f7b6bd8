"""Users' files, the event log, and the data checks."""
