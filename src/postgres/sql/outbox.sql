create table if not exists OUTBOX (
    id bigint generated always as identity primary key,
    relation oid not null,
    key_columns jsonb
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);
comment on table OUTBOX is 'snowshed outbox, format 1';
create sequence if not exists OUTBOX_position;
create or replace function OUTBOX() returns trigger
language plpgsql security definer set search_path from current as $$
begin
    if tg_op = 'TRUNCATE' then
        insert into OUTBOX (relation) values (tg_relid);
    else
        -- Columns are looked up by name, so dropping one cannot break the application's writes.
        insert into OUTBOX (relation, key_columns)
        select distinct tg_relid, coalesce((
            select jsonb_object_agg(name, version ->> name) from unnest(tg_argv) name
            where version ? name), '{}')
        from (values (to_jsonb(old)), (to_jsonb(new))) versions (version)
        where version is not null;
    end if;
    return null;
end $$;
revoke all on function OUTBOX() from public;
