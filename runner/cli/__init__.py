"""The command line. Each command has a file that reads its arguments, calls the API, and prints."""
