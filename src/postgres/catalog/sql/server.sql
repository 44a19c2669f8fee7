-- $1 is the publication, $2 the outbox and $3 the comment on a trial's publication.
select
    current_setting('server_version_num')::int as version,
    quote_ident(current_user) as role,
    quote_ident(current_database()) as database,
    current_setting('wal_level') as wal_level,
    exists (
        select from pg_roles
        where rolname = current_user and (rolreplication or rolsuper)
           or rolname = 'rds_replication' and pg_has_role(oid, 'usage')
    ) as can_replicate,
    exists (select from pg_roles where rolname = 'rds_replication') as is_rds,
    has_database_privilege(current_database(), 'create') as can_create,
    current_setting('max_replication_slots')::int
        - (select count(*) from pg_replication_slots) as free_slots,
    current_setting('max_wal_senders')::int as max_wal_senders,
    current_setting('max_slot_wal_keep_size') = '-1' as unlimited_retention,
    current_setting('synchronous_standby_names') as synchronous_standby_names,
    (
        select json_build_object(
            'owned', pg_has_role(pubowner, 'usage'),
            'complete', pubinsert and pubupdate and pubdelete and pubtruncate,
            'is_for_trial', obj_description(oid, 'pg_publication') is not distinct from $3,
            'revision', xmin::text)
        from pg_publication where pubname = $1
    ) as publication,
    to_regclass($2) is not null as has_outbox,
    coalesce(
        has_table_privilege(to_regclass($2), 'select')
            and has_table_privilege(to_regclass($2), 'delete')
            and has_sequence_privilege(to_regclass($2 || '_position'), 'update'),
        false
    ) as can_use_outbox
