"""What every app uses: state machines and their traces, ids, errors, and the API's conventions."""
