"""Reading the files that users write: definitions, .env files, ignore rules and the folder of an app.

The CLI and the server both use this package, so it imports neither Django nor click.
"""
