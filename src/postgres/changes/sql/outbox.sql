create table if not exists OUTBOX (
    id bigint generated always as identity primary key,
    relation oid not null,
    key_columns jsonb
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);
comment on table OUTBOX is 'snowshed outbox, format 2';
create sequence if not exists OUTBOX_position;
create or replace function OUTBOX() returns trigger
language plpgsql security definer set search_path from current set datestyle = 'ISO' as $$
declare
    before text;
    after text;
    compared text;
    found_columns int;
    versions jsonb[];
    newest bigint;
begin
    if tg_op = 'TRUNCATE' then
        insert into OUTBOX (relation) values (tg_relid);
    else
        -- Only columns that still exist are read, so no value or DDL can break a write. An argument
        -- names a key column, or after a '=' one whose change is to be reported.
        select string_agg(format('%1$L, ($1).%1$I::text', attname), ', ') filter (where attname = any (tg_argv)),
               string_agg(format('%1$L, ($2).%1$I::text', attname), ', ') filter (where attname = any (tg_argv)),
               string_agg(format('case when not record_image_eq(row(($1).%1$I), row(($2).%1$I)) then %1$L end', attname), ', ')
                   filter (where tg_op = 'UPDATE' and '=' || attname = any (tg_argv)),
               count(*) filter (where '=' || attname = any (tg_argv))
        into before, after, compared, found_columns
        from pg_attribute where attrelid = tg_relid and (attname = any (tg_argv) or '=' || attname = any (tg_argv));
        -- One that has another name just now may have changed.
        if found_columns < (select count(*) from unnest(tg_argv) argument where argument like '=%') then
            compared := null;
        end if;
        execute format('select array[jsonb_build_object(%s) || changed, jsonb_build_object(%s) || changed] from jsonb_build_object(%s) changed',
                       before, after, $changed$'', to_json(array_remove(array[$changed$ || compared || '], null))::text')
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
