create table if not exists OUTBOX (
    id bigint generated always as identity primary key,
    relation oid not null,
    key_columns jsonb
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);
comment on table OUTBOX is 'snowshed outbox, format 1';
create sequence if not exists OUTBOX_position;
create or replace function OUTBOX() returns trigger
language plpgsql security definer set search_path from current set datestyle = 'ISO' as $$
declare
    before text;
    after text;
    versions jsonb[];
    newest bigint;
begin
    if tg_op = 'TRUNCATE' then
        insert into OUTBOX (relation) values (tg_relid);
    else
        -- Only key columns that still exist are read, so no value or DDL can break a write.
        select string_agg(format('%1$L, ($1).%1$I::text', attname), ', '),
               string_agg(format('%1$L, ($2).%1$I::text', attname), ', ')
        into before, after
        from pg_attribute where attrelid = tg_relid and attname = any (tg_argv);
        execute format('select array[jsonb_build_object(%s), jsonb_build_object(%s)]', before, after)
        into versions
        using case tg_op when 'INSERT' then new else old end,
              case tg_op when 'DELETE' then old else new end;
        with added as (insert into OUTBOX (relation, key_columns) select distinct tg_relid, unnest(versions) returning id)
        select max(id) filter (where id % 1024 = 0) into newest from added;
    end if;
    -- With no reader it would grow for ever. Old rows give way to one that stands for every key.
    if newest > 1000000 then
        begin
            with removed as (
                delete from OUTBOX where id = any (array(
                    select id from OUTBOX where id between newest - 1016384 and newest - 1000000 for update skip locked))
                returning relation)
            insert into OUTBOX (relation) select distinct relation from removed;
        exception when serialization_failure then null;
        end;
    end if;
    return null;
end $$;
revoke all on function OUTBOX() from public;
