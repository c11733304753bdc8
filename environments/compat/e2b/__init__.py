"""The server side of the E2B SDK. An E2B sandbox is a Kimo session."""
