# kimo templates apply examples/notes/kimo.yaml
# kimo environments create notes --name notes
# kimo open notes
name: notes
command: exec python3 app.py
files: [app.py]
ports:
  - name: web
    port: 8000
readiness:
  path: /
