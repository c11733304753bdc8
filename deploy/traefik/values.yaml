# Values for Traefik's own chart. By default, Traefik cuts a request whose body takes over 60 s to arrive.
ports:
  web: {transport: {respondingTimeouts: {readTimeout: 1h}}}
  websecure: {transport: {respondingTimeouts: {readTimeout: 1h}}}
