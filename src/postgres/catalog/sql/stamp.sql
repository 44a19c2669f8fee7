-- It changes with any row of the catalog that a route may rest on, since every change gives a row a new xmin.
-- $1 is a JSON list of the routes' relations, $2 the publication, $3 the outbox, and $4 and $5 the slots.
with known (oid) as (
    select json_array_elements_text($1::json)::oid
    union select to_regclass($3)::oid
    union select prrelid from pg_publication_rel join pg_publication p on p.oid = prpubid where pubname = $2
),
listed (oids) as (select array_agg(oid) from known),
versions (xmin) as (
    -- By name, as a relation in another schema can take the place of one of ours.
    select c.xmin from pg_class c
    where relname = any (array(select relname from pg_class, listed where oid = any (oids))) and relpersistence <> 't'
    union all select a.xmin from pg_attribute a, listed where attrelid = any (oids) and attnum > 0
    union all select d.xmin from pg_attrdef d, listed where adrelid = any (oids)
    union all select i.xmin from pg_index i, listed where indrelid = any (oids)
    union all select c.xmin from pg_constraint c, listed where conrelid = any (oids)
    union all select i.xmin from pg_inherits i, listed where inhparent = any (oids)
    union all select i.xmin from pg_inherits i, listed where inhrelid = any (oids)
    union all select t.xmin from pg_trigger t, listed where tgrelid = any (oids) and tgname = $3
    union all select p.xmin from pg_policy p, listed where polrelid = any (oids)
    union all select r.xmin from pg_rewrite r, listed where ev_class = any (oids)
    -- Lower numbers are Postgres's own.
    union all select xmin from pg_proc where oid >= 16384
    union all select xmin from pg_operator where oid >= 16384
    union all select xmin from pg_cast where oid >= 16384
    union all select xmin from pg_ts_config_map where mapcfg >= 16384
    union all select xmin from pg_ts_dict where oid >= 16384
    union all select xmin from pg_enum where oid >= 16384
    union all select xmin from pg_extension where oid >= 16384
    union all select xmin from pg_namespace where oid > 0 and nspname !~ '^pg_'
    union all select xmin from pg_auth_members where roleid > 0
    union all select xmin from pg_database where datname = current_database()
    union all select xmin from pg_publication where pubname = $2
    union all select r.xmin from pg_publication_rel r join known on prrelid = known.oid
    union all SCHEMAS
)
select concat_ws(' ', count(*), sum(xmin::text::int8), pg_conf_load_time(), pg_is_in_recovery(),
    (select row(rolsuper, rolreplication, rolbypassrls) from pg_roles where rolname = current_user),
    array(select slot_name from pg_replication_slots where slot_name in ($4, $5) order by 1)) as catalog,
    array(select xmin::text::int8 from pg_db_role_setting
          where setdatabase in (0, (select oid from pg_database where datname = current_database()))
            and setrole in (0, (select oid from pg_roles where rolname = session_user))
          order by setdatabase, setrole) as session_defaults
from versions
