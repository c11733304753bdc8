# Starts the bundled Valkey. It saves nothing, because PostgreSQL holds every fact that matters.
exec valkey-server - <<END
bind $ADDRESS
port $PORT
requirepass $PASSWORD
notify-keyspace-events Ex
maxmemory-policy noeviction
save ""
END
