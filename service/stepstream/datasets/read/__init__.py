"""Reading datasets as the records that a live service gives."""
