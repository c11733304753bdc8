# Starts the bundled PostgreSQL, and creates its database the first time.
run_sql() {
    postgres --single -D "$1" -c exit_on_error=on -c log_min_error_statement=panic postgres >/dev/null
}

if [ ! -e "$PGDATA" ]; then
    # The folder gets its name last, so that an interrupted first start leaves no half-made database.
    draft=$PGDATA.part
    rm -rf "$draft"
    initdb -D "$draft" -U postgres -E UTF8 --locale=C.UTF-8 --data-checksums --auth-local=trust --auth-host=reject
    printf 'local all all trust\nhost kimo kimo all scram-sha-256\n' >"$draft/pg_hba.conf"
    printf 'CREATE ROLE kimo LOGIN CREATEDB\nCREATE DATABASE kimo OWNER kimo\n' | run_sql "$draft"
    mv "$draft" "$PGDATA"
fi

# The kubelet may have made the folder writable by its group, which PostgreSQL refuses.
chmod 700 "$PGDATA"
echo "ALTER ROLE kimo PASSWORD '$PASSWORD'" | run_sql "$PGDATA"
exec postgres -c listen_addresses="$ADDRESS" -c unix_socket_directories="$PGHOST" -c max_connections=200 \
    -c shared_buffers=64MB -c jit=off -c log_checkpoints=off -c log_min_error_statement=panic
